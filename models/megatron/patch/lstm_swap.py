"""Putting SequenceParallelLSTM in nn.LSTM's place within a Megatron model, and back."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tp_layers import copies
from tp_layers.kernels import torch_compat
from tp_layers.kernels.errors import warn_once
from tp_layers.lstm import SequenceParallelLSTM


def swap_lstms(model: nn.Module, **options: Any) -> None:
    def shard(stock: Any) -> nn.Module:
        configs = (getattr(module, "config", None) for module in model.modules())
        config = next((config for config in configs if hasattr(config, "sequence_parallel")), None)
        if config is None:
            raise ValueError("lstm=True needs a Megatron `config`, to follow its sequence_parallel")
        if any(hasattr(parameter, "main_grad") for parameter in stock.parameters()):
            raise RuntimeError("call patch_model(model, lstm=True) before wrapping it in DDP")
        sharded = config.sequence_parallel
        ours = SequenceParallelLSTM.from_lstm(stock, sequence_parallel=sharded, **options)
        vars(ours)["replaces_lstm"] = True
        return ours

    reasons = fallback_reasons(model)
    _replace(model, {lstm: shard(lstm) for lstm, reason in reasons.items() if reason is None})


def fallback_reasons(model: nn.Module) -> dict[nn.Module, str | None]:
    """For each nn.LSTM, what swapping it would change about the model, or None."""
    reasons: dict[nn.Module, str | None] = {}
    for lstm in model.modules():
        if isinstance(lstm, nn.LSTM):
            is_subclass = type(lstm) is not nn.LSTM
            other = f"{type(lstm).__name__} is a subclass of nn.LSTM" if is_subclass else None
            reasons[lstm] = copies.why_not_plain(lstm) or other
    return _with_shared_weights(model, reasons)


def restore_lstms(model: nn.Module) -> None:
    swapped: dict[Any, str | None] = {
        module: copies.why_not_plain(module, SequenceParallelLSTM)
        for module in model.modules()
        if hasattr(module, "replaces_lstm")
    }
    restored: dict[nn.Module, nn.Module] = {}
    made: dict[Tensor, Tensor] = {}
    for ours, why in _with_shared_weights(model, swapped).items():
        if why is None:
            restored[ours] = ours.to_lstm()
            copies.tie_as(ours, restored[ours], made)
        else:
            warn_once(f"an LSTM stays sharded, since {why}")
    _replace(model, restored)


def _with_shared_weights(model: nn.Module, reasons: dict[Any, str | None]) -> dict[Any, str | None]:
    """An LSTM stays too if it shares a weight with one that stays, or that is cut otherwise."""
    holders = defaultdict(list)
    for prefix, module in model.named_modules() if reasons else ():
        for name, tensor in (
            *torch_compat.parameters(module).items(),
            *torch_compat.buffers(module).items(),
        ):
            if tensor is not None:
                holders[copies.address(tensor)].append((module, prefix, name, tensor))

    def why_bound(lstm: nn.Module) -> str | None:
        for name, weight in lstm.named_parameters(remove_duplicate=False):
            for module, prefix, other, tensor in holders[copies.address(weight)]:
                is_cut_alike = name.startswith("weight_hr") == other.startswith("weight_hr")
                if reasons.get(module, "stays") or tensor is not weight or not is_cut_alike:
                    return f"its {name} is shared with {f'{prefix}.{other}'.lstrip('.')}"
        return None

    while bound := {m: why for m in reasons if reasons[m] is None and (why := why_bound(m))}:
        reasons = reasons | bound
    return reasons


def _replace(model: nn.Module, converted: Mapping[nn.Module, nn.Module]) -> None:
    """A module that stands in two places stays one."""
    for parent in list(model.modules()):
        for name, child in list(torch_compat.children(parent).items()):
            if child is not None and child in converted:
                setattr(parent, name, converted[child])
