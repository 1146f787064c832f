"""The fused linear layers' forward and backward passes. Arguments arrive checked.

X is [sequence, ..., features] and W is [out, in]. With sequence parallelism:

            forward                    input gradient              weight gradient
    Column  Y = gather(X) Wᵀ + b       δX = scatter(Σ δY W)        δW = δYᵀ gather(X)
    Row     Y = scatter(Σ X Wᵀ) + b    δX = gather(δY) W           δW = gather(δY)ᵀ X

Without it nothing is gathered, and both sums are all-reduces.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tp_layers.kernels import layer_ops, ops
from tp_layers.kernels.runtime.group import Group


class GradientSink(Protocol):
    """Receives the weight gradient directly, as Megatron's `main_grad` does, so autograd
    allocates none."""

    def open(self) -> tuple[Tensor, bool]:
        """Where the gradient goes, and whether it is added to what is there."""

    def close(self, weight: Tensor) -> Tensor | None:
        """What to return to autograd as the weight's gradient, once the real one is written."""


class Plan(NamedTuple):
    """How a linear layer runs: all that it needs besides tensors."""

    group: Group | None  # None: the caller communicates, as Megatron's experts do
    sequence_parallel: bool
    keep_gathered: bool = False
    sink: GradientSink | None = None
    features: int = 0  # the whole size of the weight's sharded dimension, if it is known


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def first_order_only() -> None:
    # torch's once_differentiable misses the case where δY itself needs no gradient.
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "tp-layers has no second derivatives: backward ran with create_graph=True"
        )


def autocast(tensor: Tensor) -> Tensor:
    """As autocast casts the arguments of a matmul."""
    if not isinstance(tensor, Tensor):  # left for the caller's checks to name
        return tensor
    device = tensor.device.type
    if device == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return tensor
    return tensor.to(torch.get_autocast_dtype(device)) if tensor.is_floating_point() else tensor


def row_splits(plan: Plan, leading: Sequence[int]) -> list[int] | None:
    """Each rank's rows of a whole [*leading, features], or None if it is not sharded."""
    if plan.group is None or not plan.sequence_parallel:
        return None
    batch = math.prod(leading[1:])
    return [share * batch for share in plan.group.shares(leading[0])]


def _from_rows(rows: Tensor, leading: Sequence[int]) -> Tensor:
    # Detached, because autograd forbids changing a custom function's output if it is a view.
    return rows.view(*leading, rows.shape[1]).detach()


def _local_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], weight.shape[0])
    ops.pure_matmul(as_rows(x), weight.T, as_rows(out), bias)
    return out


def gathered_product(
    plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None, seq_len: int | None, keep: bool
) -> list[Tensor]:
    """[gather(x) weightᵀ + bias], and with `keep` the gathered rows after it.

    `seq_len` is the whole length with sequence parallelism, and None without.
    """
    if plan.group is None or seq_len is None:
        return [_local_product(x, weight, bias)]
    splits = row_splits(plan, leading := (seq_len, *x.shape[1:-1]))
    assert splits is not None
    out, *kept = layer_ops.column_forward(
        as_rows(x), weight, bias, keep, splits, plan.features, plan.group.name
    )
    return [_from_rows(out, leading), *kept]


def reduced_product(plan: Plan, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Σ x weightᵀ + bias over the ranks."""
    if plan.group is None:
        return _local_product(x, weight, bias)
    splits = row_splits(plan, leading := x.shape[:-1])
    out = layer_ops.row_forward(as_rows(x), weight, bias, splits, plan.features, plan.group.name)
    return _from_rows(out, _own_share(plan, leading))


def _own_share(plan: Plan, leading: Sequence[int]) -> Sequence[int]:
    if plan.group is None or not plan.sequence_parallel:
        return leading
    return plan.group.shares(leading[0])[plan.group.rank], *leading[1:]


def gradient_buffer(plan: Plan, weight: Tensor) -> tuple[Tensor, bool]:
    return (weight.new_empty(weight.shape), False) if plan.sink is None else plan.sink.open()


class ColumnLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        plan: Plan,
        seq_len: int | None,
    ) -> Tensor:
        keep = plan.keep_gathered and ctx.needs_input_grad[1]
        output, *kept = gathered_product(plan, input, weight, bias, seq_len, keep)
        saved = kept[0] if kept else input
        ctx.save_for_backward(saved if ctx.needs_input_grad[1] else None, weight)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        (saved, weight), plan = ctx.saved_tensors, ctx.plan
        grad_output = grad_output.contiguous()
        grad_input, grad_weight = _column_grads(
            plan, grad_output, saved, weight, *ctx.needs_input_grad[:2]
        )
        return grad_input, *_parameter_grads(ctx, weight, grad_weight, grad_output), None, None


class JoinedColumns(torch.autograd.Function):
    """A Column whose weight is several, stacked. Backward stacks them again, so no copy is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        bias: Tensor | None,
        plan: Plan,
        seq_len: int | None,
        *parts: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(input if any(ctx.needs_input_grad[4:]) else None, *parts)
        ctx.plan = plan
        return gathered_product(plan, input, torch.cat(parts), bias, seq_len, keep=False)[0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        (input, *parts), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        grad_input, stacked = _column_grads(
            ctx.plan, grad_output, input, torch.cat(parts), needs[0], any(needs[4:])
        )
        sizes = [part.shape[0] for part in parts]
        grads = [None] * len(parts) if stacked is None else stacked.split(sizes)
        return grad_input, as_rows(grad_output).sum(0) if needs[1] else None, None, None, *grads


def _column_grads(
    plan: Plan,
    grad_output: Tensor,
    saved: Tensor,
    weight: Tensor,
    needs_input: bool,
    needs_weight: bool,
) -> tuple[Tensor | None, Tensor | None]:
    leading = grad_output.shape[:-1]
    grad_input = grad_weight = None
    if needs_weight:
        grad_weight, accumulate = gradient_buffer(plan, weight)
        dy, x, splits = as_rows(grad_output), as_rows(saved), row_splits(plan, leading)
        if needs_input and plan.group is not None:
            options = accumulate, plan.keep_gathered, splits, plan.features, plan.group.name
            rows = layer_ops.column_backward(dy, weight, x, grad_weight, *options)
            grad_input = _from_rows(rows, _own_share(plan, leading))
        elif plan.group is not None and splits is not None and not plan.keep_gathered:
            name = plan.group.name
            layer_ops.all_gather_weight_grad(x, dy, grad_weight, accumulate, True, splits, name)
        else:
            ops.weight_grad(dy, x, grad_weight, accumulate)
    if needs_input and grad_input is None:
        grad_input = reduced_product(plan, grad_output, weight.T, None)
    return grad_input, grad_weight


class RowLinear(torch.autograd.Function):
    """With sequence parallelism, the bias's gradient covers this rank's rows only."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.plan, ctx.leading = plan, input.shape[:-1]
        return reduced_product(plan, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        (input, weight), plan = ctx.saved_tensors, ctx.plan
        grad_output = grad_output.contiguous()
        (needs_input, needs_weight), leading = ctx.needs_input_grad[:2], ctx.leading
        grad_input = grad_weight = None
        if needs_weight:
            grad_weight, accumulate = gradient_buffer(plan, weight)
            dy, x, splits = as_rows(grad_output), as_rows(input), row_splits(plan, leading)
            if splits is None:
                ops.weight_grad(dy, x, grad_weight, accumulate)
            elif needs_input:
                options = accumulate, splits, plan.features, plan.group.name
                rows = layer_ops.row_backward(dy, weight, x, grad_weight, *options)
                grad_input = _from_rows(rows, leading)
            else:
                name = plan.group.name
                layer_ops.all_gather_weight_grad(
                    dy, x, grad_weight, accumulate, False, splits, name
                )
        if needs_input and grad_input is None:
            seq_len = leading[0] if plan.sequence_parallel else None
            (grad_input,) = gathered_product(plan, grad_output, weight.T, None, seq_len, False)
        return grad_input, *_parameter_grads(ctx, weight, grad_weight, grad_output), None


def _parameter_grads(
    ctx: Any, weight: Tensor, grad_weight: Tensor | None, grad_output: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    if grad_weight is not None and ctx.plan.sink is not None:
        grad_weight = ctx.plan.sink.close(weight)
    return grad_weight, as_rows(grad_output).sum(0) if ctx.needs_input_grad[2] else None
