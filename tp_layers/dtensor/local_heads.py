"""Running an attention that counts its heads, as if it had been built with this rank's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_layers.dtensor.shares import Span
from tp_layers.kernels import torch_compat

ByRank = tuple[tuple[str, tuple[int, ...]], ...]  # names, with each rank's value


class LocalHeads(NamedTuple):
    """What one module is told while it runs."""

    heads: tuple[Span, ...]  # each rank's query heads
    attributes: ByRank = ()  # such as `num_heads`
    config: ByRank = ()  # the same, in its config
    # Arguments with values for each head, such as ALiBi's bias: position, name, and the dimension
    # that runs over [anything, heads].
    arguments: tuple[tuple[int, str, int], ...] = ()

    def run(
        self, rank: int, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        args = list(args)
        kwargs = dict(kwargs)
        for position, name, dim in self.arguments:
            if position < len(args):
                args[position] = self._own(rank, args[position], dim)
            elif name in kwargs:
                kwargs[name] = self._own(rank, kwargs[name], dim)
        values: dict[str, Any] = {name: sizes[rank] for name, sizes in self.attributes}
        if self.config:
            own = {name: sizes[rank] for name, sizes in self.config}
            values["config"] = _Overlay(module.config, own)

        def call() -> Any:
            return forward(module, *args, **kwargs)

        if torch.compiler.is_compiling():
            return torch_compat.trust_side_effects()(_call_with, module, values, call)
        return _call_with(module, values, call)

    def _own(self, rank: int, value: Any, dim: int) -> Any:
        total = sum(self.heads[-1])
        if not isinstance(value, Tensor) or value.dim() < 3 or value.shape[dim] % total:
            return value  # it is broadcast over the heads, or an earlier layer has cut it
        by_head = value.unflatten(dim, (-1, total))
        return by_head.narrow(dim + 1, *self.heads[rank]).flatten(dim, dim + 1)


class _Overlay:
    def __init__(self, config: Any, values: dict[str, int]) -> None:
        self._config = config
        self._values = values

    def __getattr__(self, name: str) -> Any:
        return self._values[name] if name in self._values else getattr(self._config, name)


def _call_with(module: nn.Module, values: dict[str, Any], call: Callable[[], Any]) -> Any:
    before = {name: getattr(module, name) for name in values}
    try:
        for name, value in values.items():
            setattr(module, name, value)
        return call()
    finally:
        for name, value in before.items():
            setattr(module, name, value)
