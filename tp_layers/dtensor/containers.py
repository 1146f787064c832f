"""Finding what a model's arguments and results hold."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_DEEPEST = 8  # ends a walk through objects that refer to each other


def leaves(
    value: Any, skips: Callable[[str], bool] | None = None, path: str = "", depth: int = 0
) -> list[tuple[str, Any]]:
    """Each with its path, such as `batch.masks.0`, in an order that depends on the keys alone.

    Of an object other than a mapping, list, tuple or dataclass, only the tensors count. Members
    whose name `skips` accepts are left out.
    """
    members: list[tuple[str, Any]]
    is_opaque = False
    if value is None or isinstance(value, (Tensor, str, int, float)) or depth > _DEEPEST:
        return [(path, value)]
    if isinstance(value, Mapping):
        members = [(str(key), value[key]) for key in sorted(value, key=str)]
    elif isinstance(value, (tuple, list)):
        members = [(str(index), member) for index, member in enumerate(value)]
    elif hasattr(value, "__dataclass_fields__"):
        # What it stores. A config of transformers' raises when some of its fields are asked for.
        stored = getattr(value, "__dict__", None)
        stored = stored or {name: getattr(value, name, None) for name in value.__dataclass_fields__}
        members = [(name, stored[name]) for name in sorted(stored)]
    elif hasattr(value, "__dict__") and not isinstance(value, (nn.Module, ModuleType, type)):
        members = [(name, vars(value)[name]) for name in sorted(vars(value))]
        is_opaque = True
    else:
        return [(path, value)]
    found = []
    for name, member in members:
        if skips is None or not skips(name):
            step = 3 if is_opaque else 1
            found += leaves(member, skips, f"{path}.{name}" if path else name, depth + step)
    return [(at, leaf) for at, leaf in found if not is_opaque or isinstance(leaf, Tensor)]


def tensors_in(value: Any) -> list[Tensor]:
    """Not those in a key-value cache."""
    return [leaf for _, leaf in leaves(value, names_a_cache) if isinstance(leaf, Tensor)]


def names_a_cache(name: str) -> bool:
    words = name.lower().split("_")
    is_cache = "cache" in words or "caches" in words or "kv" in words
    return is_cache or name in ("past", "past_key_value", "past_key_values", "layer_past")
