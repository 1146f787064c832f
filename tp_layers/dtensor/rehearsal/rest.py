"""Styles for what stands outside the units: embeddings, the head, experts and lone layers."""

import contextlib
import statistics
from collections import defaultdict
from typing import Any

from torch import nn

from tp_layers.dtensor import dense, experts, huggingface, readers
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.plan import NAMED, ON_HEADS, Decisions, Styles, parent_of
from tp_layers.dtensor.rehearsal.recording import Recording
from tp_layers.dtensor.structure import ancestors
from tp_layers.dtensor.styles import why_not_linear


def add_rest(model: Any, recording: Recording, ranks: int, decisions: Decisions) -> None:
    decisions.styles |= _from_own_plan(model, recording, ranks)
    decisions.obstacles |= _irregular_lists(model, recording)
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if experts.is_experts(module):
            _offer(decisions, name, NAMED[plans.EXPERTS], experts.why_not_experts(module, ranks))
        elif isinstance(module, nn.LSTM):
            _offer(decisions, name, NAMED["colwise"], _why_not("colwise", module, ranks))
    ends = {"embedding_rowwise": huggingface.table_of, "colwise_gather_output": huggingface.head_of}
    for style, find in ends.items():
        if (name := names.get(module := find(model))) is not None:
            reason = "another module reads its weight" if name in recording.read else None
            reason = reason or _why_not(style, dense.base_of(module), ranks)
            _offer(decisions, name, NAMED[style], reason)
    _add_lone_layers(recording, ranks, decisions)
    _settle_ties(model, recording, ranks, decisions)


def why_whole(recording: Recording, name: str, style: Any, ranks: int) -> str | None:
    """Of a linear layer that would take and return all features."""
    parent, _, short = name.rpartition(".")
    if name in recording.read or readers.reads_weight(recording.modules[parent], short):
        return "another module reads its weight"
    return style.why_not(recording.linears[name], ranks)


def _why_not(style: str, module: nn.Module, ranks: int) -> str | None:
    return NAMED[style].why_not(module, ranks)  # type: ignore[union-attr]


def _offer(decisions: Decisions, name: str, style: Any, obstacle: str | None) -> None:
    if obstacle is None:
        decisions.styles[name] = style
    else:
        decisions.notes[name] = obstacle


def _from_own_plan(model: Any, recording: Recording, ranks: int) -> Styles:
    """For the modules that the rehearsal did not reach. Their first call is audited."""
    by_parent: dict[str, dict[str, Any]] = defaultdict(dict)
    for pattern, style in (getattr(model, "tp_plan", None) or {}).items():
        for name in plans.matching(recording.modules, pattern):
            by_parent[parent_of(name)][name] = style
    found: Styles = {}
    for given in by_parent.values():
        is_simple = {*given.values()} - {ON_HEADS} == {"colwise", "rowwise"}
        if is_simple and not any(name in recording.inputs for name in given):
            with contextlib.suppress(ValueError):
                styles = {name: NAMED[style] for name, style in given.items()}
                plans.add_head_norms(model, styles)
                plans.check_styles(model, styles, ranks)
                found |= styles
    return found


def _irregular_lists(model: nn.Module, recording: Recording) -> dict[str, str]:
    """Which blocks of these run depends on the data, or on chance."""
    found = {}
    for name in dict.fromkeys(map(parent_of, recording.kinds)):
        if "expert" in name.rpartition(".")[2]:
            found[name] = "each expert gets other tokens"
        elif getattr(model.get_submodule(parent_of(name)), "layerdrop", 0):
            found[name] = "LayerDrop may skip its first or last block"
    return found


def _add_lone_layers(recording: Recording, ranks: int, decisions: Decisions) -> None:
    """Each costs a collective in both passes, which a small one is not worth."""
    sizes = {name: module.weight.numel() for name, module in recording.linears.items()}
    smallest = statistics.median_low(sizes.values() or [0]) / 4
    units = decisions.known - set(recording.kinds)
    for name, module in recording.modules.items():
        if not dense.is_linear(module) or name in decisions.styles or name in decisions.notes:
            continue
        if name not in sizes:
            decisions.notes[name] = why_not_linear(module) or "it is quantized, or has been changed"
        elif units & set(ancestors(name)):
            decisions.notes[name] = (
                "it is a side branch of its attention or MLP, and not one of the projections"
            )
        elif sizes[name] < smallest:
            decisions.notes[name] = "it is small"
        else:
            narrows = dense.out_features(module) < dense.in_features(module)
            style = NAMED["rowwise_split_input" if narrows else "colwise_gather_output"]
            _offer(decisions, name, style, why_whole(recording, name, style, ranks))
            unpaired = "it is in no attention or MLP"
            decisions.notes.setdefault(
                name, unpaired if name in recording.inputs else recording.failure
            )


def _settle_ties(model: nn.Module, recording: Recording, ranks: int, decisions: Decisions) -> None:
    """The owners of a tied parameter are all sharded alike, or all stay whole."""
    styles = decisions.styles
    plans.add_ties(model, decisions, ranks)
    for name, style in list(styles.items()):
        module = dense.base_of(model.get_submodule(name))
        if name in recording.read or (not isinstance(style, str) and style.why_not(module, ranks)):
            del styles[name]
    while (tie := plans.broken_tie(model, decisions)) is not None:
        for name, other in (tie, tie[::-1]):
            styles.pop(parent_of(name).removesuffix(".base_layer"), None)
            decisions.cuts.pop(name, None)
            decisions.notes[parent_of(name)] = f"it is tied to {other}"
