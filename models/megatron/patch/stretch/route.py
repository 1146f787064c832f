"""How a stretch reaches beyond its own layer.

A layer returns its real output. It has also computed the next layer's QKV from that, or the head's
logits, and leaves them here. They count only if that very output is what the next module is given.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


class Route(contextlib.ExitStack):
    """Lasts for one call of a GPTModel or a TransformerBlock."""

    def __init__(self, block: Any, model: Any = None, joins_ends: bool = False) -> None:
        super().__init__()
        self.block = block
        self.model = model
        self.joins_ends = joins_ends  # the model's embedding and head
        self.may_cross = False  # from one layer into the next
        self.is_agreed: bool | None = None  # by the ranks' vote, once they have taken one
        self._ahead: tuple[nn.Module, Tensor, Tensor] | None = None

    def following(self, layer: nn.Module) -> Any:
        """The next layer, or after the last one None."""
        layers = list(self.block.layers)
        return [*layers, None][layers.index(layer) + 1]

    def leave(self, layer: nn.Module, input: Tensor, qkv: Tensor) -> None:
        self._ahead = layer, input, qkv

    def take(self, layer: nn.Module, input: Tensor) -> Tensor | None:
        ahead = self._ahead
        self._ahead = None
        return ahead[2] if ahead and ahead[0] is layer and ahead[1] is input else None


current = contextvars.ContextVar[Route | None]("route", default=None)


@contextlib.contextmanager
def taking(route: Route) -> Iterator[None]:
    token = current.set(route)
    try:
        with route:
            yield
    finally:
        current.reset(token)
