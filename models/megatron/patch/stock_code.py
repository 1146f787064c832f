"""Notices when another library replaces code that our forward would bypass.

ModelOpt quantises by swapping Megatron's matmul function during each call, and MindSpeed by
replacing the methods of its autograd function. So the check runs at every call.
"""

from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.models.megatron.installed import package_of

_LIBRARIES = ("megatron", "transformer_engine")
# These define the collectives, `Function.apply`, and decorators such as `custom_fwd`.
_NEUTRAL = ("tp_layers", "torch", "torch_npu", "contextlib", "typing_extensions", "warnings")


def is_stock(value: Any, name: str) -> bool:
    """Whether `value` is the function or class that its library defined under `name`.

    A function is known by its code and globals, since `functools.wraps` copies its names.
    """
    if isinstance(value, type):
        return package_of(value.__module__) in _LIBRARIES and value.__name__ == name
    if any(value is collective for collective in vars(dist).values()):
        return True
    function = getattr(value, "__func__", value)
    if not isinstance(function, FunctionType):
        return False
    package = package_of(function.__globals__.get("__name__", ""))
    if package not in _LIBRARIES + _NEUTRAL:
        return False
    if hasattr(function, "__wrapped__"):
        return is_stock(function.__wrapped__, name)
    return package in _NEUTRAL or function.__code__.co_name == name


def methods_of(cls: type, *names: str) -> tuple[str, ...]:
    """`forward`, and those of `names` that this release has."""
    return "forward", *(name for name in names if hasattr(cls, name))


class StockCode:
    """The attributes of modules and classes that stock's forward and backward go through.

    An autograd function brings its methods along. Names that this release lacks are skipped.
    """

    def __init__(self, names: dict[Any, tuple[str, ...]]) -> None:
        places = [(owner, name) for owner in names for name in names[owner] if hasattr(owner, name)]
        for value in [getattr(owner, name) for owner, name in places]:
            if isinstance(value, type) and issubclass(value, torch.autograd.Function):
                places += [(value, method) for method in ("forward", "backward", "apply")]
        self._owners = [owner for owner, _ in places]
        self._names = [name for _, name in places]
        self._approved: list[Any] = [object()] * len(places)

    def replaced(self) -> str | None:
        """The name of one that is not stock's just now, or None."""
        if torch.compiler.is_compiling():
            # Dynamo cannot trace the search. Taking a value's id makes it guard the graph on it.
            for owner, name in zip(self._owners, self._names, strict=True):
                if name != "apply":  # which it treats as an op of its own
                    id(getattr(owner, name))
        return self._search()

    @torch.compiler.assume_constant_result
    def _search(self) -> str | None:
        values = list(map(getattr, self._owners, self._names))
        if values == self._approved:
            return None
        for index, (owner, name) in enumerate(zip(self._owners, self._names, strict=True)):
            if values[index] != self._approved[index] and not is_stock(values[index], name):
                return f"{owner.__name__.rpartition('.')[2]}.{name}"
            self._approved[index] = values[index]
        return None
