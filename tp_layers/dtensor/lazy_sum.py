"""An embedding's output, whose sum over the ranks has not been taken yet.

The model reads its shape, and hands it to the first block, whose stretch then sums it in chunks.
Anything else that is done to it takes the sum first.
"""

from typing import Any

import torch
from torch import Tensor

from tp_layers.collectives import gather_rows, summed
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta")
READS_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class _StandIn(torch.autograd.Function):
    """An autograd function that is given a LazySum sends its gradient here, past the sum."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, shape: list[int], scattered_over: Group | None) -> Tensor:
        ctx.shape = terms.shape
        ctx.group = scattered_over
        return terms.new_full((), torch.nan).expand(shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.group is not None:
            grad = gather_rows(grad.flatten(0, -2), ctx.group, ctx.shape[:-1].numel())
        return grad.reshape(ctx.shape), None, None


class LazySum(Tensor):
    terms: Tensor  # [batch, sequence, hidden]
    group: Group
    is_scattered: bool  # it stands for this rank's run of the tokens
    value: Tensor | None

    @staticmethod
    def of(terms: Tensor, group: Group, is_scattered: bool = False) -> "LazySum":
        shape = list(terms.shape)
        if is_scattered:
            shape = [1] * (terms.dim() - 2) + [group.shares(terms.shape[:-1].numel())[group.rank]]
            shape.append(terms.shape[-1])
        lazy = _StandIn.apply(terms, shape, group if is_scattered else None).as_subclass(LazySum)
        lazy.terms = terms
        lazy.group = group
        lazy.is_scattered = is_scattered
        lazy.value = None
        return lazy

    def scattered(self) -> "LazySum":
        return LazySum.of(self.terms, self.group, True)

    def taken(self) -> Tensor:
        if self.value is None:
            with torch.set_grad_enabled(self.terms.requires_grad):  # even if this use needs none
                rows = summed(self.terms.flatten(0, -2), self.group, self.is_scattered)
                self.value = rows.view(self.shape)
        return self.value

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in READS_NO_VALUE:
            with torch_compat.DisableTorchFunction():
                return function(*args, **kwargs or {})
        args, kwargs = torch_compat.tree_map_only(cls, cls.taken, (args, kwargs or {}))
        return function(*args, **kwargs)
