"""What must survive when a module's weights are copied into another module, or else forbid it."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from tp_layers.kernels import torch_compat
from tp_layers.module import ShardedModule

_HOOKS = ("forward pre-hook", "forward hook", "backward pre-hook", "backward hook")
# All that a call of nn.LSTM goes through, but for its checks.
_METHODS = (
    "forward",
    "__call__",
    torch_compat.CALL_METHOD,
    "permute_hidden",
    torch_compat.LSTM_WEIGHTS_METHOD,
)


def why_not_plain(module: Any, kind: type[nn.Module] = nn.LSTM) -> str | None:
    """What this module of that `kind` has besides its options and weights."""
    if not isinstance(module, kind):
        return f"it is a {type(module).__name__}, and not an {kind.__name__}"
    names = _weight_names(module)
    for name in names:
        if parametrize.is_parametrized(module, name):
            return f"its {name} has a parametrization"
        if (parameter := torch_compat.parameters(module).get(name)) is None:
            return f"its {name} is computed, as by pruning, weight_norm or spectral_norm"
        if torch_compat.gradient_hooks(parameter) or torch_compat.post_accumulate_grad_hooks(
            parameter
        ):
            return f"its {name} has a gradient hook"
    for name in _METHODS:
        if name in vars(module) or getattr(type(module), name, None) is not getattr(
            kind, name, None
        ):
            return f"this {type(module).__name__} has its own {name}"
    for hook, registered in zip(_HOOKS, torch_compat.call_hooks(module), strict=True):
        if registered:
            return f"it has a {hook}"
    if torch_compat.has_state_dict_hooks(module):
        return "it has a state dict hook"
    held = (
        torch_compat.parameters(module)
        | torch_compat.buffers(module)
        | torch_compat.children(module)
    )
    if others := sorted(name for name in held.keys() - names if held[name] is not None):
        return f"it holds {others[0]} besides its weights"
    first_at: dict[int, str] = {}
    for name in names:
        first = first_at.setdefault(address(getattr(module, name)), name)
        if getattr(module, first) is not getattr(module, name):
            return f"its {first} and {name} are two parameters in the same memory"
    return None


def address(tensor: Tensor) -> int:
    """Equal for tensors that begin in the same memory."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return tensor.data_ptr() if is_dense and not tensor.is_meta and tensor.numel() else -id(tensor)


def _weight_names(module: Any) -> list[str]:
    if isinstance(module, ShardedModule):
        return list(module.shardings)
    if isinstance(module, nn.Linear):
        return ["weight"] if module.bias is None else ["weight", "bias"]
    return torch_compat.lstm_weight_names(module)


def tie_as(source: ShardedModule, copy: nn.Module, copies: dict[Tensor, Tensor]) -> None:
    """Gives `copy` one parameter wherever `source` has one. `copies` carries over to others."""
    for name in source.shardings:
        setattr(copy, name, copies.setdefault(getattr(source, name), getattr(copy, name)))


class _Shard(NamedTuple):
    parameter: "weakref.ref[Tensor]"
    layout: tuple[object, ...]  # all that must be equal for another module to use it
    users: "weakref.WeakSet[nn.Module]"  # the LSTMs that it has been handed out for


_shards = WeakIdKeyDictionary()  # a whole parameter -> its latest _Shard


def share_as(lstm: nn.LSTM, ours: ShardedModule) -> None:
    """Where a weight has been sharded already, under another name or for another LSTM, `ours`
    takes that shard. Converting the same LSTM again makes a copy that shares nothing.
    """
    found: dict[Tensor, _Shard] = {}
    for name, sharding in ours.shardings.items():
        whole, own = getattr(lstm, name), getattr(ours, name)
        layout = sharding, weakref.ref(ours.group.communicator), own.dtype, own.device
        if whole not in found:
            earlier = _shards.get(whole)
            if earlier is None or lstm in earlier.users or earlier.parameter() is None:
                earlier = _Shard(weakref.ref(own), layout, weakref.WeakSet())
            found[whole] = earlier
        if found[whole].layout != layout:
            raise ValueError(
                f"from_lstm would change this LSTM, since its {name} is shared with a weight that "
                "is cut along another dimension, or has another group, dtype or device"
            )
        setattr(ours, name, found[whole].parameter())
    for whole, shard in found.items():
        shard.users.add(lstm)
        _shards[whole] = shard
