"""The gradient of a norm's weight, summed over the ranks without stopping the backward pass.

A blocking all-reduce, however small, would wait for all that the link has yet to carry.
"""

from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import first_order_only
from tp_layers.kernels import open_ops, torch_compat
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule.backlog import backlog_of


def summed_later(parameter: Tensor, group: Group) -> Tensor:
    """A copy of `parameter`, whose gradient is summed."""
    return _StartSum.apply(_WaitForSum.apply(parameter, group), group)


class _WaitForSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Group) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.group = group
        ctx.shape = parameter.shape
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        summing: Any = backlog_of(ctx.group).kept.pop(ctx)
        return summing.wait().view(ctx.shape), None


class _StartSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return parameter.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        first_order_only()
        backlog = backlog_of(ctx.group)
        waiting = ctx.next_functions[0][0]
        backlog.kept[waiting] = open_ops.start_reduce(ctx.group, grad.reshape(-1, 1), None)
        if backlog.ahead.has_seen(ctx):
            deadline = backlog.ahead.deadline(torch_compat.sequence_nr(ctx))
            torch_compat.set_sequence_nr(waiting, deadline)
        return None, None
