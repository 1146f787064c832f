"""Logs a model's report after its first run.

The patch replaces methods of layers and is never handed a model. So the first time that a patched
layer runs, it finds its model on the call stack. The report follows when the model's last patched
layer has run, or else when a call of the model returns.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from tp_layers.kernels import torch_compat
from tp_layers.kernels.errors import warn_once
from tp_layers.kernels.log import say_once
from tp_layers.kernels.runtime.group import group_of
from tp_layers.kernels.stats import busiest_backend, stats
from tp_layers.models.megatron.patch.report import experts_within, is_in_fused_mlp, survey
from tp_layers.schedule.choice import PIPELINED, describe_layers

# Every layer seen so far, with its name in its model and that model's first run.
_layers = weakref.WeakKeyDictionary[nn.Module, tuple[str, "_FirstRun"]]()


class _FirstRun:
    def __init__(self, model: nn.Module) -> None:
        from tp_layers.models.megatron.patch import families
        from tp_layers.models.megatron.patch.moe_recognition import MoELayer

        self.model = weakref.ref(model)
        self.calls_before = stats()
        self.outcomes: dict[str, str | None] = {}  # why a layer ran stock's forward, or None
        self.stretches: dict[str, str] = {}  # how each transformer layer ran
        self.joined: set[str] = set()  # linear layers that ran in a stretch
        self.waiting = set()
        for name, layer in model.named_modules():
            if isinstance(layer, MoELayer):
                _layers[layer] = name, self
            elif isinstance(layer, families.CLASSES):
                _layers[layer] = name, self
                overridden = families.overrides_forward(layer, families.base_of(layer))
                if not overridden and not is_in_fused_mlp(model, name):  # else it may never call us
                    self.waiting.add(name)
        self.is_over = False
        self.hook = model.register_forward_hook(lambda *_: self.finish())

    def cancel(self) -> None:
        self.is_over = True
        self.hook.remove()

    def finish(self) -> None:
        if torch.compiler.is_compiling() or self.is_over or (model := self.model()) is None:
            return
        self.cancel()
        outcomes = self.outcomes | dict.fromkeys(self.waiting, "its forward was not called")
        report = survey(model, outcomes)
        fused = [name for name in report.swapped if name not in report.not_overlapped]
        report.across_layers = self._across_layers(model, fused) if fused else {}
        place, speaks = _place(model)
        if not speaks or not (report.swapped or report.left):
            return
        if len(report.swapped) > len(report.not_overlapped):
            backend = busiest_backend(self.calls_before)
            say_once(f"{place}on backend {backend}, {report}", any_rank=True)
        else:
            say_once(f"{place}{report}", any_rank=True)
            warn_once(f"{place}nothing was fused, so no communication is hidden")

    def _across_layers(self, model: nn.Module, fused: list[str]) -> dict[str, str]:
        from tp_layers.models.megatron.patch import families

        found = dict(self.stretches)
        pipelined = tuple(f"{name}." for name, how in found.items() if how.startswith(PIPELINED))
        for name in fused:
            layer = model.get_submodule(name)
            is_alone = not name.startswith(pipelined) and name not in self.joined
            if is_alone and isinstance(layer, families.CLASSES):
                how = describe_layers(group_of(getattr(layer, "tp_group", None)))
                return found | {"other linear layers" if pipelined else "linear layers": how}
        return found


def watch(model: nn.Module) -> Callable[[], None]:
    """Reports after the model's next run. Returns a function that cancels this."""
    return _FirstRun(_unwrapped(model)).cancel


def record(layer: nn.Module, fallback_reason: str | None) -> None:
    """A patched layer calls this after its forward, with the reason if that was stock's."""
    name, run = _layers[layer]
    if not run.is_over:
        run.outcomes.setdefault(name, fallback_reason)
        run.waiting.discard(name)
        if not run.waiting:
            run.finish()


def record_experts(layer: nn.Module) -> None:
    """For a MoELayer whose experts we have run. Their own linear layers are then never called."""
    name, run = _layers[layer]
    if not run.is_over:
        run.waiting -= {each for each in run.waiting if each.startswith(experts_within(name))}
        record(layer, None)


def record_stretch(qkv: nn.Module, how: str) -> None:
    """A transformer layer calls this with its first linear layer, before that has run."""
    find_model(qkv)
    name, run = _layers[qkv]
    if not run.is_over:
        run.stretches.setdefault(name.rpartition(".")[0].rpartition(".")[0], how)


def record_joined(layer: nn.Module) -> None:
    """For a linear layer that a stretch has run."""
    find_model(layer)
    name, run = _layers[layer]
    run.joined.add(name)
    record(layer, None)


def find_model(layer: nn.Module) -> None:
    """A patched layer calls this before its forward."""
    if layer in _layers:
        return
    model = layer
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if torch_compat.is_module_call(frame):
            caller = frame.f_locals.get("self")
            if isinstance(caller, nn.Module) and layer in caller.modules():
                model = caller
    cancel = watch(model)
    if model is layer:  # a layer on its own needs no report
        cancel()


def any_layer_has_run() -> bool:
    return bool(_layers)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Without Megatron's DDP and Float16Module."""
    while list(dict(model.named_children())) == ["module"]:
        model = model.get_submodule("module")
    return model


def _place(model: nn.Module) -> tuple[str, bool]:
    """Where this model lies in the pipeline, and whether this rank is the one to report on it.

    Each stage reports for itself, from the pipeline that rank 0 belongs to. Nothing is sent.
    """
    from megatron.core import parallel_state

    ranks = []
    if parallel_state.model_parallel_is_initialized():
        ranks = dist.get_process_group_ranks(parallel_state.get_pipeline_model_parallel_group())
    if len(ranks) < 2:
        return "", not dist.is_initialized() or dist.get_rank() == 0
    chunk = getattr(model, "vp_stage", None)
    if chunk is None:  # 0.12 keeps it in a global
        chunk = parallel_state.get_virtual_pipeline_model_parallel_rank()
    place = f"pipeline stage {parallel_state.get_pipeline_model_parallel_rank()}"
    return f"{place}: " if chunk is None else f"{place}, chunk {chunk}: ", 0 in ranks
