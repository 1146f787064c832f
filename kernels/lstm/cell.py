"""One step's gate arithmetic: natively on CPU, by torch's fused cell on accelerators, or plainly.

    i, f, o = σ(·)   j = tanh(·)   c = f c_prev + i j   h = o tanh c

    δc = δh o (1 − tanh² c) + δc′          the step before receives δc f
    δi = δc j i (1 − i)    δf = δc c_prev f (1 − f)
    δj = δc i (1 − j²)    δo = δh tanh c o (1 − o)

Tensors are contiguous [batch, units] or [batch, 4 units]. `forget` is f's place among the gates:
1 for torch's order i, f, j, o, and 2 for i, j, f, o. What is carried from step to step
(`recurrent`, `state`, `dh`, `dc`) is fp32 at least.
"""

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.compute import native

FUSED_CELL_DEVICES = ("cuda", "npu")
TORCH_ORDER = 1  # as `forget`


def split_gates(gates: Tensor, forget: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Views of i, f, j and o."""
    parts = gates.unflatten(-1, (4, gates.shape[-1] // 4)).unbind(-2)
    return parts[0], parts[forget], parts[3 - forget], parts[3]


def step(
    projected: Tensor,
    recurrent: Tensor,
    state: Tensor,
    gates: Tensor,
    c: Tensor,
    tanh_c: Tensor,
    h: Tensor,
    forget: int,
) -> None:
    """Advances the cell `state`, and fills gates (which may be `projected`), c, tanh_c and h."""
    if native.handles(gates):
        threads = torch.get_num_threads()
        native.lib.cell(projected, recurrent, state, gates, c, tanh_c, h, forget, threads)
    elif _has_fused_cell(state, forget):
        with torch.autocast(state.device.type, enabled=False):  # it would round the state
            fused = torch_compat.fused_lstm_cell(projected.to(state.dtype), recurrent, state)
        for destination, result in zip((h, state, gates), fused, strict=True):
            destination.copy_(result)
        c.copy_(state)
        torch.tanh(state, out=tanh_c)
    else:
        total = recurrent + projected
        i, f, j, o = split_gates(total, forget)
        state.mul_(f.sigmoid_()).addcmul_(i.sigmoid_(), j.tanh_())
        squashed = state.tanh()
        torch.mul(o.sigmoid_(), squashed, out=h)
        for destination, result in ((gates, total), (c, state), (tanh_c, squashed)):
            destination.copy_(result)


def step_grad(
    gates: Tensor,
    c_prev: Tensor,
    c: Tensor,
    tanh_c: Tensor,
    dh: Tensor,
    dy: Tensor | None,
    dc: Tensor,
    dgates: Tensor,
    forget: int,
) -> None:
    """With δh = dh + dy, fills dgates and takes `dc` one step back."""
    if native.handles(gates):
        threads = torch.get_num_threads()
        native.lib.cell_grad(gates, c_prev, tanh_c, dh, dy, dc, dgates, forget, threads)
        return
    dh = dh if dy is None else dh + dy
    gates, c_prev = gates.to(dc.dtype), c_prev.to(dc.dtype)
    if _has_fused_cell(dc, forget):
        fused = torch_compat.fused_lstm_cell_backward(dh, dc, c_prev, c.to(dc.dtype), gates, False)
        dgates.copy_(fused[0])
        dc.copy_(fused[1])
        return
    i, f, j, o = split_gates(gates, forget)
    di, df, dj, do = split_gates(dgates, forget)
    tanh_c = tanh_c.to(dc.dtype)
    dc.addcmul_(dh * o, 1 - tanh_c * tanh_c)
    di.copy_(dc * j * i * (1 - i))
    df.copy_(dc * c_prev * f * (1 - f))
    dj.copy_(dc * i * (1 - j * j))
    do.copy_(dh * tanh_c * o * (1 - o))
    dc.mul_(f)


def _has_fused_cell(state: Tensor, forget: int) -> bool:
    return state.device.type in FUSED_CELL_DEVICES and forget == 1 and state.numel() > 0
