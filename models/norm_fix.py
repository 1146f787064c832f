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
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    if not _owners:
        _stock, WrappedTorchNorm.__new__ = WrappedTorchNorm.__new__, staticmethod(_build)
    _owners.add(owner)


def remove(owner: str) -> None:
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    if _owners == {owner}:
        WrappedTorchNorm.__new__ = staticmethod(_stock)
    _owners.discard(owner)


def _build(cls: type, config: Any, *args: Any, **kwargs: Any) -> torch.nn.Module:
    plain = copy.copy(config)
    plain.sequence_parallel = False
    plain.persist_layer_norm = False  # on by default, and only a choice between apex's kernels
    norm = _stock(cls, plain, *args, **kwargs)
    if config.sequence_parallel:
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
    return norm
