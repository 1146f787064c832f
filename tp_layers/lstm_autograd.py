"""The LSTM's forward and backward passes, by unit and on gathered weights.

The shapes and the schedules are in kernels/lstm/time_loop.py and gathered.py.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows, first_order_only
from tp_layers.collectives import gather_columns, gather_rows, own_columns, own_rows
from tp_layers.kernels import ops
from tp_layers.kernels.compute.gemm import accumulation_dtype
from tp_layers.kernels.lstm import gathered_ops, recurrence
from tp_layers.kernels.lstm.cell import TORCH_ORDER, split_gates
from tp_layers.kernels.lstm.gathered_ops import Options
from tp_layers.kernels.lstm.time_loop import after, before
from tp_layers.kernels.runtime.group import Group, group_named


class Recurrence(torch.autograd.Function):
    """One direction of one layer after its input projection, for this rank's units.

    Returns y (this rank's steps, with sequence parallelism), and the whole h_n and c_n. h0 and c0
    are whole too. Every rank has seen all of h by the end, so y costs no exchange.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        w_hh: Tensor,
        w_hr: Tensor | None,
        h0: Tensor,
        c0: Tensor,
        padded: Tensor | None,
        reverse: bool,
        group: Group,
        sequence_parallel: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden = c0.shape[1]
        own_c0 = c0[:, group.own(hidden)]
        trace = recurrence.run(
            projected, w_hh, w_hr, h0, own_c0, padded, TORCH_ORDER, reverse, group.name
        )
        saved_h = before(trace.h, reverse)
        if _shards_h(group):
            saved_h = own_rows(saved_h, group, projected.shape[0])
        ctx.save_for_backward(w_hh, w_hr, padded, saved_h, *trace[1:])
        ctx.reverse, ctx.group, ctx.sequence_parallel = reverse, group, sequence_parallel

        steps = group.own(projected.shape[0]) if sequence_parallel else slice(None)
        h = after(trace.h, reverse)[steps]
        y = h.clone() if padded is None else h.masked_fill(padded[steps], 0)
        last = 0 if reverse else -1
        return y, trace.h[last].clone(), gather_columns(trace.c[last], group, hidden)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dh_n: Tensor, dc_n: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        w_hh, w_hr, padded, h, c, gates, tanh_c = ctx.saved_tensors
        group, needs, wide = ctx.group, ctx.needs_input_grad, accumulation_dtype(gates.dtype)
        steps, outputs, hidden = gates.shape[0], dh_n.shape[1], dc_n.shape[1]

        if ctx.sequence_parallel:
            dy = gather_rows(dy, group, steps)
        dy = own_columns(dy, group, outputs)
        if padded is not None:
            dy.masked_fill_(padded, 0)
        dh = own_columns(dh_n, group, outputs).to(wide)
        dc = own_columns(dc_n, group, hidden).to(wide)
        dgates = gates.new_empty(gates.shape)
        dh_whole = h.new_empty(0 if w_hr is None else steps, *dh_n.shape)
        inputs = gates, w_hh, w_hr, c, tanh_c, padded, dy
        recurrence.lstm_steps_grad(
            *inputs, dh, dc, dgates, dh_whole, TORCH_ORDER, ctx.reverse, group.name
        )

        dw_hh = dw_hr = None
        if needs[1]:
            h = gather_rows(h, group, steps) if _shards_h(group) else h
            dw_hh = _weight_grad(dgates, h, w_hh)
        if w_hr is not None and needs[2]:
            dw_hr = _weight_grad(dh_whole, split_gates(gates, TORCH_ORDER)[3] * tanh_c, w_hr)
        dh0 = gather_columns(dh.to(dy.dtype), group, outputs) if needs[3] else None
        dc0 = gather_columns(dc.to(dy.dtype), group, hidden) if needs[4] else None
        return dgates, dw_hh, dw_hr, dh0, dc0, None, None, None, None


def _shards_h(group: Group) -> bool:
    """Whether to save only a share of h. On two ranks that would save a ninth, for one gather."""
    return group.size > 2


def _weight_grad(grad_output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    grad = weight.new_empty(weight.shape)
    ops.weight_grad(as_rows(grad_output), as_rows(input), grad, False)
    return grad


class _Kept:
    """A last layer's whole weights, which backward needs first and so need not gather again.

    They go when the group's next pass begins, so that stacked modules too hold only one layer's.
    All ranks make the same passes, and so agree on whether the weights are still there.
    """

    def __init__(self, group: Group, weights: list[Tensor]) -> None:
        self.weights = weights
        _latest[group.communicator] = weakref.ref(self)

    @staticmethod
    def release(group: Group, unless: "_Kept | None" = None) -> None:
        reference = _latest.pop(group.communicator, None)
        if reference is not None and (kept := reference()) is not None and kept is not unless:
            kept.weights.clear()


_latest = weakref.WeakKeyDictionary[object, "weakref.ref[_Kept]"]()  # by communicator


class GatheredLayers(torch.autograd.Function):
    """All layers on gathered weights. The arguments are those of kernels/lstm/gathered_ops.py."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        save: bool,
        lengths: Tensor | None,
        masks: list[Tensor],
        x: Tensor,
        h0: Tensor,
        c0: Tensor,
        *weights: Tensor,
    ) -> tuple[Tensor, ...]:
        eager, ctx.options, keep = not torch.compiler.is_compiling(), options, False
        if eager:
            _Kept.release(group := group_named(options.group))
            keep = save and group.size > 1
        arguments = x, h0, c0, list(weights), masks, lengths, save, keep, *options
        ctx.graphs = [] if eager and options.vendor else None
        if ctx.graphs is None:
            y, h_n, c_n, *tape = gathered_ops.lstm_gathered(*arguments)
        else:
            y, h_n, c_n, *tape = gathered_ops.forward(*arguments, graphs=ctx.graphs)
        count = len(weights) * options.directions // h0.shape[0] if keep else 0
        ctx.kept = _Kept(group, tape[:count]) if keep else None
        ctx.counts = len(weights), len(masks)
        ctx.save_for_backward(lengths, *weights, *masks, *tape[count:])
        # Detached, because autograd forbids changing a custom function's output if it is a view.
        return y.detach(), h_n.detach(), c_n.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        (lengths, *saved), (weights, masks) = ctx.saved_tensors, ctx.counts
        tensors = (
            saved[:weights],
            saved[weights : weights + masks],
            lengths,
            saved[weights + masks :],
        )
        needs, kept = list(ctx.needs_input_grad[4:]), [] if ctx.kept is None else ctx.kept.weights
        if not torch.compiler.is_compiling():
            _Kept.release(group_named(ctx.options.group), unless=ctx.kept)
        arguments: Any = *grads, *tensors, kept, needs, *ctx.options
        if ctx.graphs is None:
            results = gathered_ops.lstm_gathered_grad(*arguments)
        else:
            results = gathered_ops.backward(*arguments, graphs=list(ctx.graphs))
        if ctx.kept is not None:
            kept.clear()
        remaining = iter(results)
        return None, None, None, None, *(next(remaining) if need else None for need in needs)
