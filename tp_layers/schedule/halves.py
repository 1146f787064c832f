"""A chunk's layers and moves, each as two autograd nodes: one starts a transfer, the other waits.

In backward the two trade places, and the one that waited starts the adjoint transfer. Autograd
runs the nodes in the reverse of their making, so backward is the mirror image of forward's order.

                forward: start       forward: wait         backward: start    backward: wait
    Column      gather X             Y = X Wᵀ              δX = Σ δY W        δX
    Row         Y = Σ X Wᵀ           Y                     gather δY          δX = δY W

An empty tensor links the two in the graph, and a Handoff carries the transfer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows, first_order_only
from tp_layers.kernels import open_ops
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import deferred_wgrad
from tp_layers.schedule.backlog import Backlog, Transfer, backlog_of
from tp_layers.schedule.layer import Use


class Handoff:
    """Holds forward's transfer. Backward's is in the backlog, under this key."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.transfers: list[Pending[Any]] = []

    def wait(self) -> Any:
        return self.transfers.pop().wait()


class Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, handoff: Handoff, move: Callable[[Tensor], Pending[Any]]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.handoff = handoff
        ctx.shape = x.shape
        handoff.transfers.append(move(as_rows(x.detach())))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backlog = backlog_of(ctx.handoff.group)
        transfer: Any = backlog.kept.pop(ctx.handoff)
        return backlog.wait(transfer).view(ctx.shape), None, None


class Wait(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, handoff: Handoff, adjoint: Callable[[Backlog, Tensor], Transfer]
    ) -> Tensor:
        ctx.handoff = handoff
        ctx.adjoint = adjoint
        return handoff.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        first_order_only()
        backlog = backlog_of(ctx.handoff.group)
        backlog.kept[ctx.handoff] = ctx.adjoint(backlog, grad.contiguous())
        return None, None, None


class MatmulAndStart(torch.autograd.Function):
    """A Row's first half. A Wait follows."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        x: Tensor,
        handoff: Handoff,
        use: Use,
        weight: Weight,
        splits: list[int] | None,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        rows = as_rows(x.detach())
        deferred_wgrad.remember(ctx, use, x, (weight.matrix.T,), len(rows), splits)
        ctx.handoff = handoff
        ctx.shape = x.shape
        handoff.transfers.append(open_ops.start_matmul_reduce(use.group, rows, weight, splits))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backlog = deferred_wgrad.enter(ctx)
        arriving: Any = backlog.kept.pop(ctx.handoff)
        dx = deferred_wgrad.row_backward(ctx, backlog, arriving)
        return None, None if dx is None else dx.view(ctx.shape), None, None, None, None


class WaitAndMatmul(torch.autograd.Function):
    """A Column's second half, after a Start that took `shard`. Its transfer does the GEMM."""

    @staticmethod
    def forward(
        ctx: Any,
        token: Tensor,
        link: Tensor,
        bias: Tensor | None,
        handoff: Handoff,
        use: Use,
        weights: tuple[Tensor, ...],
        shard: Tensor,
        splits: list[int] | None,
    ) -> Tensor:
        out, whole = handoff.wait()
        saved = shard if use.regathers else whole
        deferred_wgrad.remember(ctx, use, saved, weights, len(whole), splits)
        ctx.handoff = handoff
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        backlog = deferred_wgrad.enter(ctx)
        dy = grad_output.contiguous()
        dgrad = deferred_wgrad.column_backward(ctx, backlog, dy)
        if dgrad is not None:
            backlog.kept[ctx.handoff] = dgrad
        return None, None, dy.sum(0) if ctx.needs_input_grad[2] else None, *[None] * 5
