"""The experts' two GEMMs on a batch of rows, as autograd nodes.

    Up      H = spread(X) Wᵀ      δX = collect(δH W)      δW = δHᵀ spread(X)
    Down    Y = collect(A Wᵀ)     δA = spread(δY) W       δW = spread(δY)ᵀ A

Only X and H are kept: a token's copies, one for each of its experts, and A = activation(H) are made
again. That frees more memory than the deferred δW of `wgrad.py` takes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers.autograd import first_order_only
from tp_layers.kernels.compute.grouped_gemm import grouped_matmul
from tp_layers.kernels.moe.picks import Picks
from tp_layers.moe import wgrad
from tp_layers.moe.experts import Activation
from tp_layers.moe.wgrad import Call, Operand
from tp_layers.schedule.backlog import backlog_of


class Batch(NamedTuple):
    """Rows that are multiplied together."""

    experts: range  # of this rank's
    picks: Picks


class Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, x: Tensor, call: Call, weights: Sequence[Tensor], batch: Batch
    ) -> Tensor:
        ctx.call = call
        ctx.batch = batch
        ctx.save_for_backward(x if ctx.needs_input_grad[0] else None, *weights)
        return _product(batch.picks.spread(x), call, weights, batch, is_forward=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        x, *weights = ctx.saved_tensors
        picks = ctx.batch.picks
        dh = grad.contiguous()
        dx = None
        if ctx.needs_input_grad[1]:
            dx = picks.collect(_dgrad(ctx, dh, weights))
        if wgrad.is_needed(ctx):
            wgrad.add(ctx, ctx.batch.experts, picks.counts, Operand(dh), Operand(x, picks.rows))
        return None, dx, None, None, None


class Down(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        hidden: Tensor,
        probs: Tensor,
        activation: Activation,
        call: Call,
        weights: Sequence[Tensor],
        batch: Batch,
    ) -> Tensor:
        ctx.activation = activation
        ctx.call = call
        ctx.batch = batch
        ctx.save_for_backward(hidden, probs, *weights)
        a = _activated(activation, hidden, probs)
        return batch.picks.collect(_product(a, call, weights, batch, is_forward=True))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        hidden, probs, *weights = ctx.saved_tensors
        picks = ctx.batch.picks
        inputs = [each.detach().requires_grad_() for each in (hidden, probs)]
        has_dgrad = any(ctx.needs_input_grad[1:3])
        with torch.set_grad_enabled(has_dgrad):
            a = _activated(ctx.activation, *inputs)
        if wgrad.is_needed(ctx):
            operands = Operand(dy, picks.rows), Operand(a.detach())
            wgrad.add(ctx, ctx.batch.experts, picks.counts, *operands)
        grads: Sequence[Tensor | None] = None, None
        if has_dgrad:
            grads = torch.autograd.grad(a, inputs, _dgrad(ctx, picks.spread(dy), weights))
        return None, *grads, None, None, None, None


def _activated(activation: Activation, hidden: Tensor, probs: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):  # as it is in backward
        return activation(hidden, probs).to(hidden.dtype)


def _dgrad(node: Any, dy: Tensor, weights: Sequence[Tensor]) -> Tensor:
    backlog_of(node.call.queue).worked(node.call.work(len(dy)))
    return _product(dy, node.call, weights, node.batch, is_forward=False)


def _product(
    rows: Tensor, call: Call, weights: Sequence[Tensor], batch: Batch, is_forward: bool
) -> Tensor:
    if not len(rows):
        return rows.new_empty(0, call.shape[1 if is_forward else 2])
    matrices = call.projection.matrices(weights)[batch.experts.start : batch.experts.stop]
    if is_forward:
        matrices = matrices.mT if isinstance(matrices, Tensor) else [each.T for each in matrices]
    return grouped_matmul(rows, matrices, batch.picks.counts, lambda: batch.picks.mask.sum(0))
