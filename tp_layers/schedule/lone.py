"""A layer outside any stretch: forward as one fused op, and backward with δW deferred."""

import math
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows, gathered_product, reduced_product, row_splits
from tp_layers.schedule import deferred_wgrad
from tp_layers.schedule.layer import Deferral, Linear, Use, stacked


def column(input: Tensor, linear: Linear, seq_len: int | None, deferral: Deferral) -> Tensor:
    use, token = deferred_wgrad.begin(linear, deferral, 1)
    weights = tuple(weight.detach() for weight in linear.weights)
    return DeferringColumn.apply(token, input, linear.bias, use, weights, seq_len)


def row(input: Tensor, linear: Linear, deferral: Deferral) -> Tensor:
    use, token = deferred_wgrad.begin(linear, deferral, 1)
    return DeferringRow.apply(token, input, linear.bias, use, linear.weights[0].detach())


class DeferringColumn(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        input: Tensor,
        bias: Tensor | None,
        use: Use,
        weights: tuple[Tensor, ...],
        seq_len: int | None,
    ) -> Tensor:
        keep = use.plan.keep_gathered and ctx.needs_input_grad[0]
        output, *kept = gathered_product(use.plan, input, stacked(weights), bias, seq_len, keep)
        leading = output.shape[:-1]
        saved = kept[0] if kept else input
        splits = row_splits(use.plan, leading)
        deferred_wgrad.remember(ctx, use, saved, weights, math.prod(leading), splits)
        ctx.input_shape = input.shape
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backlog = deferred_wgrad.enter(ctx)
        dy = as_rows(grad_output.contiguous())
        dgrad = deferred_wgrad.column_backward(ctx, backlog, dy)
        grad_bias = dy.sum(0) if ctx.needs_input_grad[2] else None
        grad_input = None if dgrad is None else backlog.wait(dgrad).view(ctx.input_shape)
        return None, grad_input, grad_bias, None, None, None


class DeferringRow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, input: Tensor, bias: Tensor | None, use: Use, weight: Tensor
    ) -> Tensor:
        leading = input.shape[:-1]
        splits = row_splits(use.plan, leading)
        deferred_wgrad.remember(ctx, use, input, (weight,), math.prod(leading), splits)
        ctx.input_shape = input.shape
        return reduced_product(use.plan, input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backlog = deferred_wgrad.enter(ctx)
        dy = as_rows(grad_output.contiguous())
        dx = deferred_wgrad.row_backward(ctx, backlog, dy)
        grad_input = None if dx is None else dx.view(ctx.input_shape)
        return None, grad_input, dy.sum(0) if ctx.needs_input_grad[2] else None, None, None
