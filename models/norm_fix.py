"""Lets Megatron's local spec use torch's LayerNorm and RMSNorm with sequence parallelism.

Megatron refuses them because their gradients would not be summed over the ranks. Flagging the
parameters is all that `finalize_model_grads` needs to do so.
"""

import copy
from typing import Any

import torch

_owners: set[str] = set()
_stock: Any = None


def install(owner: str) -> None:
    """The fix stays until every owner has removed it."""
    global _stock
    wrapper = _wrapper()
    if not _owners:
        _stock, wrapper.__new__ = wrapper.__new__, staticmethod(_build)
    _owners.add(owner)


def remove(owner: str) -> None:
    wrapper = _wrapper()
    if _owners == {owner}:
        wrapper.__new__ = staticmethod(_stock)
    _owners.discard(owner)


def _wrapper() -> Any:
    try:
        from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    except ImportError:  # where older releases have it
        from megatron.core.transformer.torch_norm import WrappedTorchNorm
    return WrappedTorchNorm


def _build(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
    plain = copy.copy(config)
    plain.sequence_parallel = False
    plain.persist_layer_norm = False  # on by default, and only a choice between apex's kernels
    norm = _stock(cls, plain, *args, **kwargs)
    if config.sequence_parallel:
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
    return norm
