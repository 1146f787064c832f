"""An embedding's output, whose sum over the ranks has not been taken yet.

The model reads its shape, and hands it to the first block, whose stretch then sums it in chunks.
Anything else that is done to it takes the sum first.
"""

from typing import Any

import torch
from torch import Tensor

from tp_layers.collectives import summed
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cpu", "is_cuda", "is_meta")
READS_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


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
        lazy = terms.new_full((), torch.nan).expand(shape).as_subclass(LazySum)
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
