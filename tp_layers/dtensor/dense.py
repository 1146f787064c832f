"""The classes that compute x Wᵀ + b and nothing else."""

from typing import Any

from torch import nn


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D is a linear layer whose weight is [in, out]."""
    return _is_transformers(module, "Conv1D")


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def has_plain_forward(module: nn.Module) -> bool:
    is_known = is_transposed(module) or _is_transformers(module, "FalconLinear")
    return is_known or type(module).forward is nn.Linear.forward


def base_of(module: Any) -> Any:
    """The layer that peft has adapted, or the module itself."""
    return getattr(module, "base_layer", module)


def in_features(module: Any) -> int:
    return module.nx if is_transposed(module) else module.in_features


def out_features(module: Any) -> int:
    return module.nf if is_transposed(module) else module.out_features


def _is_transformers(module: nn.Module, name: str) -> bool:
    kind = type(module)
    return kind.__name__ == name and kind.__module__.startswith("transformers.")
