"""All that `parallelize` will do to a model."""

import math
import re
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from tp_layers.dtensor import dense, huggingface, lora, randomness, structure
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.local_heads import LocalHeads
from tp_layers.dtensor.plan import ON_HEADS, Decisions, Styles, is_column, is_row, parent_of
from tp_layers.dtensor.shares import Cut, chunk


class Entry(NamedTuple):
    """A module that has parameters, or one parameter."""

    name: str
    style: str
    note: str
    elements: int
    on_a_rank: int  # the first, which holds the most


@dataclass(frozen=True, repr=False)
class ShardingPlan:
    """What `analyse` returns. Print it, or pass it to `parallelize` as `plan=`.

    Modules are given by their full names.
    """

    model_name: str
    ranks: int
    decisions: Decisions  # the rest follows from these
    compress: str | None
    sequence_parallel: bool
    styles: Styles
    parents: dict[str, list[str]]  # the modules whose Columns share an input, and those Columns
    lists: dict[str, str | None]  # of blocks, each with what keeps its tokens whole
    regions: list[str]  # those of them that shard their tokens
    units: list[str]  # the attentions and MLPs
    models: list[str]  # what a program may call with a batch
    sharded_head: str | None  # if a loss can take its logits sharded
    head_sizes: set[int]
    seeds_dropout: bool
    layout: int  # a checksum of the parameters' names and shapes
    entries: list[Entry] = field(compare=False)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        decisions: Decisions,
        ranks: int,
        sequence_parallel: bool,
        compress: str | None,
    ) -> "ShardingPlan":
        styles = {
            name: style if isinstance(style, str) else style.compressing(compress)
            for name, style in decisions.styles.items()
        }
        leaves = lora.expanded(model, styles)
        guessed = structure.sharing_parents(model, styles, decisions.cuts)
        parents = {name: guessed[name] for name in guessed if name not in decisions.known}
        parents |= decisions.parents
        lists = structure.block_lists(model, styles, parents, decisions.cuts)
        lists |= {name: why for name, why in decisions.obstacles.items() if name in lists}
        regions = [name for name, obstacle in lists.items() if obstacle is None]
        regions = regions if sequence_parallel and ranks > 1 else []
        return cls(
            model_name=type(model).__name__,
            ranks=ranks,
            decisions=decisions,
            compress=compress,
            sequence_parallel=sequence_parallel,
            styles=styles,
            # A list's own blocks are given shards, even if they look like an attention or an MLP.
            parents={name: parents[name] for name in parents if parent_of(name) not in regions},
            lists=lists,
            regions=regions,
            units=structure.units(model, styles),
            models=structure.models(model, list(lists)),
            sharded_head=huggingface.head_for_loss(model, styles)
            if decisions.shards_loss
            else None,
            head_sizes=set(filter(None, map(plans.head_size, model.modules()))),
            seeds_dropout=ranks > 1 and randomness.has_dropout(model),
            layout=layout_of(model),
            entries=_entries(model, leaves, decisions, ranks),
        )

    @property
    def cuts(self) -> dict[str, Cut]:
        return self.decisions.cuts

    @property
    def local_heads(self) -> dict[str, LocalHeads]:
        return self.decisions.local_heads

    @property
    def share(self) -> float:
        """Of the model's parameters, on the rank that holds the most."""
        total = sum(entry.elements for entry in self.entries)
        return sum(entry.on_a_rank for entry in self.entries) / max(1, total)

    @property
    def summary(self) -> str:
        total = sum(entry.elements for entry in self.entries)
        held = f"a rank holds {self.share:.1%} of its {total:,} parameters"
        return f"{self.model_name} on {self.ranks} rank{'s' * (self.ranks > 1)}: {held}"

    def unit_around(self, name: str) -> str | None:
        """An attention counts as inside itself, since it may return its heads' weights."""
        if name in self.units and name and parent_of(name) not in self.lists:
            return name
        return next((at for at in structure.ancestors(name) if at in self.units), None)

    def unit_of(self, name: str) -> str | None:
        """For what a module does inside: a block, too, may be a unit."""
        return name if name in self.units else self.unit_around(name)

    def planned_around(self, name: str) -> str | None:
        """The module with a style that is this one, or that holds it as peft's layers do."""
        return next((at for at in [name, *structure.ancestors(name)] if at in self.styles), None)

    def takes_tokens(self, name: str) -> bool:
        """Whether a region's shards reach this Column as they are."""
        planned = self.planned_around(name)
        if planned is None or not is_column(self.styles[planned]):
            return False
        if planned != name and not name.endswith(".base_layer"):  # LoRA's B follows its A
            return self.sees_tokens(name)
        return parent_of(planned) not in self.parents

    def sees_tokens(self, name: str) -> bool:
        """Whether a module in a region is applied to this rank's tokens alone."""
        planned = self.planned_around(name)
        if planned is not None and is_row(self.styles[planned]):
            return True
        if planned is not None and parent_of(planned) in self.parents:
            return planned.rpartition(".")[2] in self.parents[parent_of(planned)]
        return not any(at in self.parents for at in [name, *structure.ancestors(name)])

    def is_on_heads(self, name: str) -> bool:
        """Whether a module that stays whole gets only this rank's heads' part of its gradient."""
        style = self.styles.get(self.planned_around(name))  # type: ignore[arg-type]
        return style == ON_HEADS or getattr(style, "is_inner", False)

    def __repr__(self) -> str:
        rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
        for entry in self.entries:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)
            rows[pattern, entry.style, entry.note].append(entry.name)
        patterns = [pattern for pattern, *_ in rows]
        table = [
            (pattern if patterns.count(pattern) == 1 else _some(names), style, note)
            for (pattern, style, note), names in rows.items()
        ]
        first, second = (max((len(row[at]) for row in table), default=0) for at in (0, 1))
        lines = [f"  {a:{first}}  {b:{second}}  {c}".rstrip() for a, b, c in table]
        for name, obstacle in self.lists.items():
            how = "shards its tokens" if name in self.regions else "keeps its tokens whole"
            lines.append(f"{name or 'The model'} {how}" + (f": {obstacle}" if obstacle else ""))
        return "\n".join([self.summary, *lines])


def layout_of(model: nn.Module) -> int:
    shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
    return zlib.crc32(repr(shapes).encode())


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _entries(model: nn.Module, leaves: Styles, decisions: Decisions, ranks: int) -> list[Entry]:
    entries: dict[str, Entry] = {}
    seen = set()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = parent_of(name)
        style = leaves.get(owner)
        note = decisions.notes.get(owner.removesuffix(".base_layer"), "")
        dim = plans.sharded_dim(model, name, leaves, decisions.cuts)
        if name in decisions.cuts:
            label = ON_HEADS if dim is None else f"sharded by dimension {dim}"
        elif style is not None:
            label = style if isinstance(style, str) else style.label(model.get_submodule(owner))
        else:
            label = "replicate"
            note = note or _why_whole(model.get_submodule(owner), owner)
        elements = 0 if id(parameter) in seen else parameter.numel()
        seen.add(id(parameter))
        shape = list(parameter.shape)
        if dim is not None:
            shape[dim] = chunk(shape[dim], 0, ranks)[1]
        has_children = next(model.get_submodule(owner).children(), None) is not None
        key = name if has_children and style is None else owner or name
        before = entries.get(key, Entry(key, label, note, 0, 0))
        entries[key] = before._replace(
            elements=before.elements + elements,
            on_a_rank=before.on_a_rank + min(elements, math.prod(shape)),
        )
    return list(entries.values())


def _why_whole(module: nn.Module, name: str) -> str:
    if ".lora_" in name:
        return "it is LoRA's narrow side"
    if dense.is_linear(module) or isinstance(module, nn.Embedding):
        return "it is not in the plan"
    if all(parameter.dim() < 2 for parameter in module.parameters(recurse=False)):
        return "it has only vectors"
    return f"no style shards a {type(module).__name__}"
