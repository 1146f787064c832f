"""Telling the user what was fused, so that the flag is never silently off."""

import re
from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from tp_layers.lstm import SequenceParallelLSTM
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron.installed import package_of
from tp_layers.models.megatron.patch import lstm_swap

_ONE_OP = "Transformer Engine runs this whole MLP as one op"
# Classes that do linear layers' work and are never fused. They may not be importable, so they are
# known by the end of their name, or of a base's.
_NEVER_FUSED = {
    "GroupedLinear": "grouped experts run as one GEMM",
    "GroupedMLP": "grouped experts run as one GEMM",
    "LayerNormMLP": _ONE_OP,
    "ParallelLinear": "this {name} is not one of Megatron's own layers",  # such as MindSpeed's
}


@dataclass
class PatchReport:
    """Modules by name: those that now run our kernels, and those left to stock, with the reason.

    `not_overlapped` holds those of `swapped` that have no communication to hide, with the reason.
    `repairs` holds the attributes of Megatron that we replaced, with the upstream bug.
    `across_layers` says, once the model has run, which parts of that schedule did, or why not.
    """

    swapped: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    not_overlapped: dict[str, str] = field(default_factory=dict)
    repairs: dict[str, str] = field(default_factory=dict)
    across_layers: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        fused = [name for name in self.swapped if name not in self.not_overlapped]
        sections = {
            "fused": fused,
            "without overlap": [f"{name}: {why}" for name, why in self.not_overlapped.items()],
            "left to stock": [f"{name}: {why}" for name, why in self.left.items()],
            "across layers": [f"{name}: {how}" for name, how in self.across_layers.items()],
            "repaired": [f"{name}: {bug}" for name, bug in self.repairs.items()],
        }
        alone = f"{len(self.not_overlapped)} without overlap, " if self.not_overlapped else ""
        lines = [f"  {kind}: {line}" for kind, names in sections.items() for line in _folded(names)]
        return "\n".join([f"{len(fused)} layers fused, {alone}{len(self.left)} left", *lines])


def survey(model: nn.Module, outcomes: dict[str, str | None] | None = None) -> PatchReport:
    """`outcomes` says for layers that have been watched why they ran stock's forward, or None."""
    from tp_layers.models.megatron.patch import families, linears, moe_recognition

    report = PatchReport(repairs=repairs.applied())
    lstms = lstm_swap.fallback_reasons(model)
    taken_over: tuple[str, ...] = ()  # these experts are reported through their MoELayer
    for name, module in model.named_modules():
        left = alone = None
        if f"{name}.".startswith(taken_over):
            continue
        if isinstance(module, moe_recognition.MoELayer):
            if outcomes and name in outcomes:
                left = outcomes[name]
            else:
                left = moe_recognition.fallback_reason(module) or moe_recognition.veto_reason(
                    module
                )
            if not left:
                taken_over += (experts_within(name),)
        elif isinstance(module, families.CLASSES):
            if outcomes and name in outcomes:
                left = outcomes[name]
            elif is_in_fused_mlp(model, name):
                left = _ONE_OP
            else:
                left = families.expected_fallback_reason(module)
            if not left:
                alone = families.no_overlap_reason(module)
        elif isinstance(module, SequenceParallelLSTM):
            if module.group.size == 1:
                alone = linears.NOT_PARALLEL
        elif isinstance(module, nn.LSTM):
            left = lstms[module] or "an nn.LSTM is swapped only by patch_model(model, lstm=True)"
        else:
            left = _never_fused_reason(module)
            parts = module.children()  # a wrapper of layers is reported through them
            if not left or any(
                isinstance(part, families.CLASSES) or _never_fused_reason(part) for part in parts
            ):
                continue
        if left:
            report.left[name] = left
        else:
            report.swapped.append(name)
        if alone:
            report.not_overlapped[name] = alone
    return report


def experts_within(name: str) -> str:
    """The start of the names of a MoELayer's experts."""
    return f"{name}.experts.".lstrip(".")


def is_in_fused_mlp(model: nn.Module, name: str) -> bool:
    """Megatron's TEFusedMLP gives its layers' weights to one op of TE's, and never calls them."""
    parent = model.get_submodule(name.rpartition(".")[0])
    return any(cls.__name__ == "TEFusedMLP" for cls in type(parent).__mro__)


def _never_fused_reason(module: nn.Module) -> str | None:
    for cls in type(module).__mro__:
        for suffix, reason in _NEVER_FUSED.items():
            if cls.__name__.endswith(suffix) and package_of(cls.__module__) != "tp_layers":
                return reason.format(name=type(module).__name__)
    return None


def _folded(names: list[str]) -> list[str]:
    """layers.0.mlp, layers.1.mlp -> layers.*.mlp (×2)"""
    counts = Counter(re.sub(r"\.\d+(?=[.:]|$)", ".*", name) for name in names)
    return [name if count == 1 else f"{name} (×{count})" for name, count in counts.items()]
