"""What a stretch has computed for the module after its own block."""

from typing import Any

from torch import Tensor


class Ahead:
    """The result counts only if that module is given the very tensor that it was computed from."""

    def __init__(self) -> None:
        self._left: tuple[object, Tensor, Any] | None = None

    def leave(self, taker: object, input: Tensor, result: Any) -> None:
        self._left = taker, input, result

    def take(self, taker: object, input: Tensor) -> Any:
        left = self._left
        self._left = None
        return left[2] if left and left[0] is taker and left[1] is input else None
