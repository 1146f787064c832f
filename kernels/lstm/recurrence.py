"""The time loop as custom ops, with the hidden units sharded over a group's ranks.

The shapes are in time_loop.py.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Size, Tensor

from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace
from tp_layers.kernels.runtime.group import group_named


def run(
    projected: Tensor,
    w_hh: Tensor,
    w_hr: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    padded: Tensor | None,
    forget: int,
    reverse: bool,
    group: str,
    in_place: bool = False,
) -> Trace:
    """projected [T, B, 4U] is the input's term of the gates; h0 is [B, P] and c0 [B, U].

    `in_place` lets the gates take its memory, which no tracer may see.
    """
    is_reused = in_place and projected.is_contiguous()
    gates = projected.detach() if is_reused else projected.new_empty(projected.shape)
    trace = Trace.around(gates, h0.shape[1])
    lstm_steps(projected, w_hh, w_hr, h0, c0, padded, *trace, forget, reverse, group)
    return trace


def run_backward(loop: TimeLoop, *tensors: Tensor) -> None:
    """`TimeLoop.backward`, as a call of its own."""
    gates, c, tanh_c, dy, dh, dc, dgates, dh_whole = tensors
    inputs = gates, loop.w_hh, loop.w_hr, c, tanh_c, loop.padded, dy
    lstm_steps_grad(*inputs, dh, dc, dgates, dh_whole, loop.forget, loop.reverse, loop.group.name)


def _flops(gates: Size, w_hh: Size, w_hr: Size | None, *_: object) -> int:
    return 2 * gates[0] * gates[1] * (math.prod(w_hh) + (math.prod(w_hr) if w_hr else 0))


@custom_op("h", "c", "gates", "tanh_c", flops=_flops)
def lstm_steps(
    projected: Tensor,
    w_hh: Tensor,
    w_hr: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    padded: Tensor | None,
    h: Tensor,
    c: Tensor,
    gates: Tensor,
    tanh_c: Tensor,
    forget: int,
    reverse: bool,
    group: str,
) -> None:
    def work(loop: TimeLoop) -> None:
        loop.forward(projected, h0, c0, Trace(h, c, gates, tanh_c))

    _as_one_call(Op.LSTM_ALL_GATHER_MATMUL, gates, work, w_hh, w_hr, padded, forget, reverse, group)


@custom_op("dgates", "dh_whole", updates=("dh", "dc"), flops=_flops)
def lstm_steps_grad(
    gates: Tensor,
    w_hh: Tensor,
    w_hr: Tensor | None,
    c: Tensor,
    tanh_c: Tensor,
    padded: Tensor | None,
    dy: Tensor,
    dh: Tensor,
    dc: Tensor,
    dgates: Tensor,
    dh_whole: Tensor,
    forget: int,
    reverse: bool,
    group: str,
) -> None:
    def work(loop: TimeLoop) -> None:
        loop.backward(gates, c, tanh_c, dy, dh, dc, dgates, dh_whole)

    op = Op.LSTM_MATMUL_REDUCE_SCATTER
    _as_one_call(op, gates, work, w_hh, w_hr, padded, forget, reverse, group)


def _as_one_call(
    op: Op,
    gates: Tensor,
    work: Callable[[TimeLoop], None],
    w_hh: Tensor,
    w_hr: Tensor | None,
    padded: Tensor | None,
    forget: int,
    reverse: bool,
    group: str,
) -> None:
    ranks = group_named(group)
    steps, batch, _ = gates.shape
    outputs = w_hh.shape[1]

    def on_transport(transport: Transport, call: Call) -> None:
        work(TimeLoop(w_hh, w_hr, padded, forget, reverse, ranks, transport))

    details = f"{steps} steps with {outputs} outputs"
    splits = (batch,) * ranks.size
    ranks.run(op, gates, splits, ranks.shares(outputs)[0], on_transport, details=details)


@custom_op("padded")
def lstm_padding(lengths: Tensor, padded: Tensor) -> None:
    """lengths [B] -> padded [T, B, 1]. An op, so that compiled code checks the values too."""
    steps = padded.shape[0]
    if bad := [length for length in lengths.tolist() if not 1 <= length <= steps]:
        raise ValueError(f"lengths must lie between 1 and the {steps} steps, got {bad[0]}")
    times = torch.arange(steps, device=padded.device)
    torch.ge(times[:, None], lengths.to(padded.device), out=padded[..., 0])


def padding_of(lengths: Tensor | Sequence[int], steps: int, like: Tensor) -> Tensor:
    """`like` is [..., B, features]."""
    lengths, batch = torch.as_tensor(lengths), like.shape[-2]
    if lengths.shape != (batch,) or lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise ValueError(
            f"lengths must be {batch} integers, one for each sequence; "
            f"got {lengths.dtype} of shape {list(lengths.shape)}"
        )
    padded = like.new_empty(steps, batch, 1, dtype=torch.bool)
    lstm_padding(lengths, padded)
    return padded
