"""Swapping the fused layers into Megatron, and out again.

The layers get a new `forward`, and a MoELayer the steps of moe_steps.py. Their classes, parameters
and state dicts stay stock's, so checkpoints and code that checks a layer's class are unaffected.
`patch_megatron` also pipelines the transformer layers (stretch/), installs compat/'s repairs, and
on a CPU reroutes the collectives of small_collectives.py.

Megatron is imported only by the functions, so that `enable_megatron_on_cpu` can still come first.
"""

import contextlib
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from tp_layers.kernels.runtime.group import group_of
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron.patch import first_run
from tp_layers.models.megatron.patch.lstm_swap import restore_lstms, swap_lstms
from tp_layers.models.megatron.patch.report import PatchReport, survey
from tp_layers.models.replacements import Replacements

_replaced = Replacements()  # by fuse_classes
on_unpatch = contextlib.ExitStack()  # callbacks that `unpatch_megatron` runs first
_patched_models = weakref.WeakKeyDictionary[nn.Module, Callable[[], None]]()


def patch_megatron(
    *,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
    keep_gathered: bool = False,
) -> None:
    """Fuses the parallel linear layers of every Megatron model, built before or after.

    Calling it again only changes the options, which are those of `ColumnParallelLinear`.
    """
    group_of(None, backend, chunks, compress)  # checks them
    repairs.install("patch")
    fuse_classes(backend=backend, chunks=chunks, compress=compress, keep_gathered=keep_gathered)


def fuse_classes(**given: Any) -> None:
    """`patch_megatron` without the repairs."""
    from tp_layers.models.megatron.patch import (
        families,
        forwards,
        linears,
        moe_steps,
        small_collectives,
    )
    from tp_layers.models.megatron.patch.stretch import forwards as stretch

    options = linears.Options(**given)
    restore_classes()
    for cls in families.CLASSES:
        _replaced.set(cls, "forward", forwards.for_class(cls, options))
    for replacement in stretch.replacements():
        _replaced.set(*replacement)
    for name, step in moe_steps.replacements(moe_steps.MoELayer, options).items():
        _replaced.set(moe_steps.MoELayer, name, step)
    if repairs.is_used_by("cpu"):
        for replacement in small_collectives.replacements(options):
            _replaced.set(*replacement)


def restore_classes() -> None:
    _replaced.close()


def unpatch_megatron() -> None:
    """Gives every Megatron linear layer stock's forward back, `patch_model`'s included."""
    on_unpatch.close()
    restore_classes()
    repairs.remove("patch")
    for model in list(_patched_models):
        _restore_forwards(model)


def patch_model(
    model: nn.Module,
    *,
    lstm: bool = False,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
    keep_gathered: bool = False,
) -> PatchReport:
    """Fuses the parallel linear layers of one model, and says which.

    With `lstm`, each nn.LSTM becomes a SequenceParallelLSTM with the same weights, following the
    model's `sequence_parallel`. That makes new parameters, so do it before wrapping in DDP.
    """
    from tp_layers.models.megatron.patch import families, forwards, linears, moe_steps

    group_of(None, backend, chunks, compress)
    if lstm:
        swap_lstms(model, backend=backend, chunks=chunks, compress=compress)
    options = linears.Options(backend, chunks, compress, keep_gathered)
    for module in model.modules():
        is_linear = isinstance(module, families.CLASSES)
        if is_linear and not families.overrides_forward(module, families.base_of(module)):
            module.forward = forwards.for_instance(module, options)
        if isinstance(module, moe_steps.MoELayer):
            for name, step in moe_steps.replacements(type(module), options).items():
                if name not in vars(module) or hasattr(vars(module)[name], "stock_step"):
                    setattr(module, name, MethodType(step, module))
    if model not in _patched_models:
        _patched_models[model] = first_run.watch(model)
    return survey(model)


def unpatch_model(model: nn.Module) -> None:
    """Undoes `patch_model`. If it swapped LSTMs, all ranks call this together."""
    _restore_forwards(model)
    restore_lstms(model)


def _restore_forwards(model: nn.Module) -> None:
    from tp_layers.models.megatron.patch import families

    for module in model.modules():
        if families.is_fused(vars(module).get("forward")):
            del module.forward
        for name, value in list(vars(module).items()):
            if isinstance(value, MethodType) and hasattr(value, "stock_step"):
                delattr(module, name)
    if cancel_report := _patched_models.pop(model, None):
        cancel_report()
