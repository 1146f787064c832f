"""Swapping the fused layers into Megatron, and out again.

Only `forward` is replaced. Classes, parameters, their attributes and state dicts stay stock's, so
checkpoints and code that checks a layer's class are unaffected.
"""

import contextlib
import weakref
from types import MethodType
from typing import Any

import torch
from torch import nn

from tp_layers.kernels import stats
from tp_layers.kernels.team import team_of
from tp_layers.lstm import SequenceParallelLSTM
from tp_layers.models import accumulation, cpu, norm_fix
from tp_layers.models.report import PatchReport, refuse_transformer_engine, say_once

_undo = contextlib.ExitStack()  # of patch_megatron
_patched_models: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def patch_megatron(
    *, backend: str | None = None, chunks: int | None = None, keep_gathered: bool = False
) -> None:
    """Fuses the parallel linear layers of every Megatron model, built before or after.

    Calling it again only changes the options, which are those of `ColumnParallelLinear`.
    """
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer.module import MegatronModule

    from tp_layers.models import linears, small_collectives

    team_of(None, backend, chunks)  # checks them
    options = linears.Options(backend, chunks, keep_gathered)
    _undo.close()
    for linear in linears.LINEARS:
        _replace(linear, "forward", linears.fused_forward(linear, options))
    _replace(MegatronModule, "__call__", _reporting_call())
    if cpu.is_enabled():
        for replacement in small_collectives.replacements(options):
            _replace(*replacement)
    norm_fix.install("patch")
    _undo.callback(norm_fix.remove, "patch")
    if accumulation.do_without_apex(layers):  # its stand-in stays, for models built meanwhile
        _undo.callback(setattr, layers, "_grad_accum_fusion_available", False)


def unpatch_megatron() -> None:
    """Gives every Megatron linear layer stock's forward back, `patch_model`'s included."""
    _undo.close()
    for model in list(_patched_models):
        _restore_forwards(model)


def patch_model(
    model: nn.Module,
    *,
    lstm: bool = False,
    backend: str | None = None,
    chunks: int | None = None,
    keep_gathered: bool = False,
) -> PatchReport:
    """Fuses the parallel linear layers of one model, and says which.

    With `lstm`, each nn.LSTM becomes a SequenceParallelLSTM with the same weights, following the
    model's `sequence_parallel`. That makes new parameters, so do it before wrapping in DDP.
    """
    from tp_layers.models import linears

    team_of(None, backend, chunks)
    refuse_transformer_engine(model)
    if lstm:
        _swap_lstms(model, backend=backend, chunks=chunks)
    options = linears.Options(backend, chunks, keep_gathered)
    for module in model.modules():
        if isinstance(module, linears.LINEARS) and not _why_unreachable(module):
            forward = linears.fused_forward(linears.base_of(module), options)
            module.forward = MethodType(forward, module)  # type: ignore[method-assign]
    if model not in _patched_models:
        _report_after_first_call(model)
    _patched_models.add(model)
    return _survey(model)


def unpatch_model(model: nn.Module) -> None:
    """Undoes `patch_model`. If it swapped LSTMs, all ranks call this together."""
    _restore_forwards(model)
    for parent, name, child in _children(model):
        if getattr(child, "replaces_lstm", False):
            setattr(parent, name, child.to_lstm())


def _replace(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _is_ours(forward: Any) -> bool:
    return getattr(forward, "is_fused", False)


def _restore_forwards(model: nn.Module) -> None:
    for module in model.modules():
        if _is_ours(vars(module).get("forward")):
            del module.forward
    _patched_models.discard(model)


def _children(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [(parent, *child) for parent in model.modules() for child in parent._modules.items()]


def _swap_lstms(model: nn.Module, **options: Any) -> None:
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((config for config in configs if hasattr(config, "sequence_parallel")), None)
    found = [entry for entry in _children(model) if type(entry[2]) is nn.LSTM]
    if found and config is None:
        raise ValueError("lstm=True needs a model with a Megatron `config`, for sequence_parallel")
    if any(hasattr(p, "main_grad") for _, _, stock in found for p in stock.parameters()):
        raise RuntimeError("call patch_model(model, lstm=True) before wrapping the model in DDP")
    swapped: dict[nn.Module, nn.Module] = {}  # one that is used twice stays one
    for parent, name, stock in found:
        if stock not in swapped:
            sharded = config is not None and config.sequence_parallel
            ours = SequenceParallelLSTM.from_lstm(stock, sequence_parallel=sharded, **options)
            vars(ours)["replaces_lstm"] = True
            swapped[stock] = ours
        setattr(parent, name, swapped[stock])


def _why_unreachable(layer: nn.Module) -> str | None:
    from tp_layers.models import linears

    if (
        not _is_ours(layer.forward)
        and getattr(layer.forward, "__func__", None) not in linears.STOCK_FORWARD.values()
    ):
        return f"this {type(layer).__name__} has a forward of its own"
    return None


def _survey(model: nn.Module) -> PatchReport:
    from tp_layers.models import linears

    report = PatchReport()
    for name, module in model.named_modules():
        if isinstance(module, linears.LINEARS):
            reason = _why_unreachable(module) or linears.why_left(module)
        elif isinstance(module, nn.LSTM):
            reason = "only a plain nn.LSTM is swapped, by patch_model(model, lstm=True)"
        elif isinstance(module, SequenceParallelLSTM):
            reason = None
        else:
            continue
        if reason is None:
            report.swapped.append(name)
        else:
            report.left[name] = reason
    return report


def _report(model: nn.Module, calls_before: dict[tuple[str, str], int]) -> None:
    used = {key[1] for key, count in stats().items() if count > calls_before.get(key, 0)}
    while isinstance(getattr(model, "module", None), nn.Module):  # DDP and Float16Module
        model = model.get_submodule("module")
    if (report := _survey(model)).swapped or report.left:
        say_once(f"on backend {', '.join(sorted(used)) or 'none'}, {report}")


def _report_after_first_call(model: nn.Module) -> None:
    calls_before = stats()

    def hook(module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            handle.remove()
            if module in _patched_models:
                _report(module, calls_before)

    handle = model.register_forward_hook(hook)


def _reporting_call() -> Any:
    """A `__call__` that checks each model before its first run and reports after it."""
    seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def call(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or model in seen:
            return nn.Module.__call__(model, *args, **kwargs)
        refuse_transformer_engine(model)
        seen.update(model.modules())
        calls_before = stats()
        output = nn.Module.__call__(model, *args, **kwargs)
        _report(model, calls_before)
        return output

    return call
