"""One LSTM layer on one device, with the interface of CANN's SingleLayerLstm and its gradient.

x [T, B, I]    w [4H, I + H], x's columns first    b [4H]    init_h, init_c, dh, dc [1, B, H]
y, h, c, dy, tanhct and the activated gates i, j, f, o [T, B, H]

seq_length    a [T, B, H] mask in x's dtype (1 valid, 0 padded), or integer lengths [B].
              At a padded step y is 0, h and c carry over, dy is dropped and dx is 0.
direction     UNIDIRECTIONAL, or REDIRECTIONAL: last step first, with time indices kept
gate_order    of w's rows: ijfo, or torch's ifjo
"""

import torch
from torch import Tensor

from tp_layers.kernels import ops
from tp_layers.kernels.lstm import recurrence
from tp_layers.kernels.lstm.backward import through_time
from tp_layers.kernels.lstm.cell import split_gates
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace, after, before, freeze_padded
from tp_layers.kernels.runtime.group import ALONE
from tp_layers.kernels.validation import check_first, check_like

_IS_REVERSE = {"UNIDIRECTIONAL": False, "REDIRECTIONAL": True}
_FORGET_PLACE = {"ijfo": 2, "ifjo": 1}


@torch.no_grad()
def single_layer_lstm(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    init_h: Tensor,
    init_c: Tensor,
    seq_length: Tensor | None = None,
    *,
    direction: str = "UNIDIRECTIONAL",
    gate_order: str = "ijfo",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns y, h, c, i, j, f, o, tanhct."""
    reverse, forget = _options(direction, gate_order)
    x, padded = _checked(x, w, b, init_h, init_c, seq_length)
    w_ih, w_hh = w[:, : x.shape[2]], w[:, x.shape[2] :]
    projected = x.new_empty(*x.shape[:2], w.shape[0])
    bias = None if b is None else b.contiguous()
    ops.pure_matmul(x.flatten(0, 1), w_ih.T, projected.flatten(0, 1), bias)
    trace = recurrence.run(
        projected, w_hh, None, init_h[0], init_c[0], padded, forget, reverse, ALONE.name
    )
    h, c = after(trace.h, reverse), after(trace.c, reverse)
    y = h.clone() if padded is None else h.masked_fill(padded, 0)
    i, f, j, o = (gate.contiguous() for gate in split_gates(trace.gates, forget))
    return y, h, c, i, j, f, o, trace.tanh_c


@torch.no_grad()
def single_layer_lstm_grad(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    y: Tensor | None,
    init_h: Tensor,
    init_c: Tensor,
    h: Tensor,
    c: Tensor,
    dy: Tensor,
    dh: Tensor | None,
    dc: Tensor | None,
    i: Tensor,
    j: Tensor,
    f: Tensor,
    o: Tensor,
    tanhct: Tensor,
    seq_length: Tensor | None = None,
    *,
    direction: str = "UNIDIRECTIONAL",
    gate_order: str = "ijfo",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns dw, db, dx, dh_prev, dc_prev. dh and dc are the final state's gradients."""
    reverse, forget = _options(direction, gate_order)
    x, padded = _checked(x, w, b, init_h, init_c, seq_length)
    saved = {"h": h, "c": c, "dy": dy, "i": i, "j": j, "f": f, "o": o, "tanhct": tanhct}
    for name, tensor in (saved if y is None else {**saved, "y": y}).items():
        check_like(name, tensor, x, (*x.shape[:2], init_h.shape[2]))
    finals = _final("dh", dh, init_h), _final("dc", dc, init_c)

    gates = torch.cat((i, f, j, o) if forget == 1 else (i, j, f, o), dim=2).contiguous()
    if padded is not None:
        freeze_padded(gates, padded, forget, 0, 1)
        tanhct = tanhct.masked_fill(padded, 0)
    h, c = (torch.cat(p[::-1] if reverse else p).contiguous() for p in ((init_h, h), (init_c, c)))
    w_ih, w_hh = w[:, : x.shape[2]], w[:, x.shape[2] :]
    loop = TimeLoop(w_hh, None, padded, forget, reverse)
    grads = through_time(loop, Trace(h, c, gates, tanhct), dy, *finals, recurrence.run_backward)

    dw = grads.of_weight(torch.cat((x, before(h, reverse)), dim=2))
    dx = x.new_empty(x.shape)
    ops.pure_matmul(grads.gates.flatten(0, 1), w_ih, dx.flatten(0, 1), None)
    return dw, grads.of_bias(), dx, grads.h0[None].to(x.dtype), grads.c0[None].to(x.dtype)


def _options(direction: str, gate_order: str) -> tuple[bool, int]:
    if direction not in _IS_REVERSE:
        raise ValueError(f"direction must be {' or '.join(_IS_REVERSE)}, got {direction!r}")
    if gate_order not in _FORGET_PLACE:
        raise ValueError(f"gate_order must be {' or '.join(_FORGET_PLACE)}, got {gate_order!r}")
    return _IS_REVERSE[direction], _FORGET_PLACE[gate_order]


def _checked(
    x: Tensor, w: Tensor, b: Tensor | None, h0: Tensor, c0: Tensor, seq_length: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """x with its padding zeroed, since even 0 × NaN would reach dw, and where the padding is."""
    check_first("x", x, 3)
    check_first("w", w, 2)
    (steps, batch, features), hidden = x.shape, w.shape[0] // 4
    if not steps:
        raise ValueError("x must have at least one step, got a sequence of length 0")
    check_like("w", w, x, (4 * hidden, features + hidden))
    if b is not None:
        check_like("b", b, x, (4 * hidden,))
    check_like("init_h", h0, x, (1, batch, hidden))
    check_like("init_c", c0, x, (1, batch, hidden))
    if seq_length is None:
        return x, None
    if isinstance(seq_length, Tensor) and seq_length.is_floating_point():
        check_like("seq_length", seq_length, x, (steps, batch, hidden))
        padded = seq_length == 0
    else:
        padded = recurrence.padding_of(seq_length, steps, x)
    return x.masked_fill(padded.all(2, keepdim=True), 0), padded


def _final(name: str, gradient: Tensor | None, state: Tensor) -> Tensor:
    if gradient is None:
        return torch.zeros_like(state[0])
    check_like(name, gradient, state, tuple(state.shape))
    return gradient[0]
