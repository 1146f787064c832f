"""Swapping the fused layers into Megatron, and out again.

Only `forward` is replaced. Classes, parameters, their attributes and state dicts stay stock's, so
checkpoints and code that checks a layer's class are unaffected. Megatron is imported only by the
functions, so that `enable_megatron_on_cpu` can still come first.
"""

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
from tp_layers.models.megatron_cpu import enable
from tp_layers.models.replacements import Replacements

_replaced = Replacements()  # by fuse_classes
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
    from tp_layers.models.megatron.patch import forwards, linears, small_collectives

    options = linears.Options(**given)
    restore_classes()
    for cls in forwards.CLASSES:
        _replaced.set(cls, "forward", forwards.fused_forward(cls, options))
    if enable.is_enabled():
        for replacement in small_collectives.replacements(options):
            _replaced.set(*replacement)


def restore_classes() -> None:
    _replaced.close()


def unpatch_megatron() -> None:
    """Gives every Megatron linear layer stock's forward back, `patch_model`'s included."""
    from tp_layers.models.megatron.cli import compare

    compare.cancel()  # or its next step would patch again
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
    from tp_layers.models.megatron.patch import forwards, linears

    group_of(None, backend, chunks, compress)
    if lstm:
        swap_lstms(model, backend=backend, chunks=chunks, compress=compress)
    options = linears.Options(backend, chunks, compress, keep_gathered)
    for module in model.modules():
        if isinstance(module, forwards.CLASSES) and not forwards.why_unreachable(module):
            forward = forwards.fused_forward(forwards.base_of(module), options)
            module.forward = MethodType(forward, module)
    if model not in _patched_models:
        _patched_models[model] = first_run.watch(model)
    return survey(model)


def unpatch_model(model: nn.Module) -> None:
    """Undoes `patch_model`. If it swapped LSTMs, all ranks call this together."""
    _restore_forwards(model)
    restore_lstms(model)


def _restore_forwards(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(vars(module).get("forward"), "is_fused"):
            del module.forward
    if cancel_report := _patched_models.pop(model, None):
        cancel_report()
