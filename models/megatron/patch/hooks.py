"""The hooks of modules whose calls we skip."""

from typing import Any

from torch import nn

from tp_layers.kernels import torch_compat
from tp_layers.models.megatron.installed import package_of

_PARAMETER_GATHER = "DistributedDataParallel._make_forward_pre_hook"


def has_hooks(module: nn.Module) -> bool:
    """Apart from ours, and from the one that `gather_parameters` runs."""
    for table in (*torch_compat.call_hooks(module), *torch_compat.global_call_hooks()):
        for hook in table.values():
            is_ours = package_of(getattr(hook, "__module__", None) or "") == "tp_layers"
            if not is_ours and not _gathers_parameters(hook):
                return True
    return False


def gather_parameters(module: nn.Module) -> None:
    """With `overlap_param_gather`, a module's parameters are ready only after its pre-hook."""
    for hook in torch_compat.call_hooks(module)[0].values():
        if _gathers_parameters(hook):
            hook(module)


def _gathers_parameters(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith(_PARAMETER_GATHER)
