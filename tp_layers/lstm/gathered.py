"""The routes "batch" and "sequence". Their shapes and schedule are in kernels/lstm/gathered.py."""

import weakref
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import first_order_only
from tp_layers.kernels.lstm import gathered_ops
from tp_layers.kernels.lstm.gathered_ops import Options
from tp_layers.kernels.runtime.group import Group, group_named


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
