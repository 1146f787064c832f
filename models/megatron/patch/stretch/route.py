"""How a stretch reaches beyond its own layer.

A layer returns its real output. It has also computed the next layer's QKV from that, or the head's
logits, and leaves them here. They count only if that very output is what the next module is given.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from torch import nn

from tp_layers.schedule.ahead import Ahead


class Route(contextlib.ExitStack, Ahead):
    """Lasts for one call of a GPTModel or a TransformerBlock."""

    def __init__(self, block: Any, model: Any = None, joins_ends: bool = False) -> None:
        contextlib.ExitStack.__init__(self)
        Ahead.__init__(self)
        self.block = block
        self.model = model
        self.joins_ends = joins_ends  # the model's embedding and head
        self.may_cross = False  # from one layer into the next
        self.is_agreed: bool | None = None  # by the ranks' vote, once they have taken one

    def following(self, layer: nn.Module) -> Any:
        """The next layer, or after the last one None."""
        layers = list(self.block.layers)
        return [*layers, None][layers.index(layer) + 1]


current = contextvars.ContextVar[Route | None]("route", default=None)


@contextlib.contextmanager
def taking(route: Route) -> Iterator[None]:
    token = current.set(route)
    try:
        with route:
            yield
    finally:
        current.reset(token)
