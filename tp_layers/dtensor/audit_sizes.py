"""Following a shard's size through Python, to find where it is used as a value.

`q.shape[1]` is this rank's number of heads. That suits a `view`, but ALiBi's slopes or a scale that
are computed from it are not the whole model's.
"""

from collections.abc import Callable
from typing import Any

from tp_layers.dtensor.audit_rules import is_elementwise, names

_TAKE_VALUES = names("arange linspace logspace tensor as_tensor scalar_tensor new_tensor")


class LocalSize(int):
    """An int that calls `misused` with the name of whatever takes it for a value."""

    misused: Callable[[str], None]

    def __new__(cls, value: int, misused: Callable[[str], None]) -> "LocalSize":
        size = super().__new__(cls, value)
        size.misused = misused
        return size

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def __float__(self) -> float:  # as by math.sqrt
        self.misused("float")
        return float(int(self))

    def __neg__(self) -> "LocalSize":
        return LocalSize(-int(self), self.misused)


def _define(name: str) -> None:
    def method(self: LocalSize, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        plain = float(int(self)) if isinstance(other, float) else int(self)
        result = getattr(plain, f"__{name}__")(other)
        if isinstance(other, LocalSize) and "div" in name:  # a ratio, which sharding leaves alone
            return result
        if isinstance(result, int):
            return LocalSize(result, self.misused)
        if name != "truediv" or not result.is_integer():  # int(width / head_dim) is a size
            self.misused(name.removeprefix("r"))
        return result

    setattr(LocalSize, f"__{name}__", method)


for _name in names("add sub mul floordiv truediv pow"):
    _define(_name)
    _define(f"r{_name}")


def check_arguments(function: str, arguments: list[Any]) -> None:
    for argument in arguments:
        if isinstance(argument, tuple | list) and function in _TAKE_VALUES:
            check_arguments(function, list(argument))
        elif isinstance(argument, LocalSize):
            is_arithmetic = is_elementwise(function) and not function.endswith("_like")
            if function in _TAKE_VALUES or is_arithmetic:
                argument.misused(function)
