"""Telling the user what was fused, so that the flag is never silently off."""

import logging
import os
import re
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import nn

_logger = logging.getLogger("tp_layers")
_logger.setLevel(_logger.level or logging.INFO)
_said: set[str] = set()

# Classes that hold linear layers' weights but are never fused, by name: they may not be importable.
_NEVER_FUSED = {
    "GroupedLinear": "grouped experts run as one GEMM",
    "GroupedMLP": "grouped experts run as one GEMM",
    "LayerNormMLP": "Transformer Engine runs this whole MLP as one op",
}


@dataclass
class PatchReport:
    """Modules by name: those that now run our kernels, and those left to stock, with the reason.

    `not_overlapped` holds those of `swapped` that have no communication to hide, with the reason.
    """

    swapped: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    not_overlapped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        fused = [name for name in self.swapped if name not in self.not_overlapped]
        sections = {
            "fused": fused,
            "without overlap": [f"{name}: {why}" for name, why in self.not_overlapped.items()],
            "left to stock": [f"{name}: {why}" for name, why in self.left.items()],
        }
        alone = f"{len(self.not_overlapped)} without overlap, " if self.not_overlapped else ""
        lines = [f"  {kind}: {line}" for kind, names in sections.items() for line in _folded(names)]
        return "\n".join([f"{len(fused)} layers fused, {alone}{len(self.left)} left", *lines])


def survey(model: nn.Module, outcomes: dict[str, str | None] | None = None) -> PatchReport:
    """`outcomes` says for layers that have been watched why they ran stock's forward, or None."""
    from tp_layers.lstm import SequenceParallelLSTM
    from tp_layers.models.megatron.patch import forwards, linears, lstm_swap

    report, lstms = PatchReport(), lstm_swap.why_left(model)
    for name, module in model.named_modules():
        left = alone = None
        if isinstance(module, forwards.CLASSES):
            expected = forwards.why_unreachable(module) or forwards.why_expected_left(module)
            left = (outcomes or {}).get(name, expected)
            alone = None if left else forwards.why_not_overlapped(module)
        elif isinstance(module, SequenceParallelLSTM):
            alone = linears.NOT_PARALLEL if module.group.size == 1 else None
        elif isinstance(module, nn.LSTM):
            left = lstms[module] or "an nn.LSTM is swapped only by patch_model(model, lstm=True)"
        elif (left := _why_never_fused(module)) is None:
            continue
        if left:
            report.left[name] = left
        else:
            report.swapped.append(name)
        if alone:
            report.not_overlapped[name] = alone
    return report


def _why_never_fused(module: nn.Module) -> str | None:
    names = (cls.__name__ for cls in type(module).__mro__)
    return next(filter(None, map(_NEVER_FUSED.get, names)), None)


def _folded(names: list[str]) -> list[str]:
    """layers.0.mlp, layers.1.mlp -> layers.*.mlp (×2)"""
    counts = Counter(re.sub(r"\.\d+(?=[.:]|$)", ".*", name) for name in names)
    return [name if count == 1 else f"{name} (×{count})" for name, count in counts.items()]


def say_once(message: str, any_rank: bool = False, level: int = logging.INFO) -> None:
    """Logs on rank 0, or on `any_rank`. Prints instead if the program has not set up logging."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
    if (rank and not any_rank) or message in _said or not _logger.isEnabledFor(level):
        return
    _said.add(message)
    if _logger.hasHandlers():
        _logger.log(level, "tp-layers: %s", message)
    else:
        print(f"tp-layers: {message}", file=sys.stderr, flush=True)
