"""All that `parallelize` decides about a model, before it changes anything."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from tp_layers.dtensor import audit, huggingface, lora, randomness, structure
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.plan import ON_HEADS, Styles, parent_of
from tp_layers.dtensor.structure import BlockList
from tp_layers.kernels.errors import warn_once


@dataclass(frozen=True)
class Analysis:
    """Modules are given by their full names."""

    styles: Styles
    leaves: Styles  # with the linears inside each adapted layer in that layer's place
    parents: dict[str, list[str]]  # the modules whose Columns share an input, and those Columns
    lists: list[str]  # of blocks
    regions: list[str]  # those of them that shard their tokens
    units: list[str]  # the attentions and MLPs
    models: list[str]  # what a program may call with a batch
    head_sizes: set[int]
    seeds_dropout: bool

    def unit_around(self, name: str) -> str | None:
        """An attention counts as inside itself, since it may return its heads' weights."""
        if name in self.units and name and parent_of(name) not in self.lists:
            return name
        return next((at for at in structure.ancestors(name) if at in self.units), None)

    def takes_tokens(self, name: str) -> bool:
        """Whether a region's shards reach this layer as they are."""
        planned = next(at for at in [name, *structure.ancestors(name)] if at in self.styles)
        return parent_of(planned) not in self.parents

    def is_on_heads(self, name: str) -> bool:
        return any(self.styles.get(at) == ON_HEADS for at in [name, *structure.ancestors(name)])


def analyse(
    model: nn.Module,
    plan: Mapping[str, Any] | None,
    ranks: int,
    sequence_parallel: bool,
    compress: str | None,
) -> Analysis:
    styles = _styles(model, plan)
    for name, style in styles.items():
        if not isinstance(style, str):
            styles[name] = style.compressing(compress)
    leaves = lora.expanded(model, styles)
    plans.check(model, leaves, ranks)
    parents = structure.sharing_parents(model, styles)
    lists = structure.block_lists(model, styles, parents)
    regions = _shardable(lists) if sequence_parallel and ranks > 1 else []
    return Analysis(
        styles=styles,
        leaves=leaves,
        # A list's own blocks are given shards, even if they look like an attention or an MLP.
        parents={name: parents[name] for name in parents if parent_of(name) not in regions},
        lists=[blocks.name for blocks in lists],
        regions=regions,
        units=structure.units(model, styles),
        models=_models(model, lists),
        head_sizes=set(filter(None, map(plans.head_size, model.modules()))),
        seeds_dropout=ranks > 1 and randomness.has_dropout(model),
    )


def _styles(model: nn.Module, plan: Mapping[str, Any] | None) -> Styles:
    if plan is not None:
        styles = plans.matched(model, plan, strict=True)
    else:
        own_plan = huggingface.without_experts(model, getattr(model, "tp_plan", None) or {})
        styles = plans.matched(model, own_plan, strict=False)
        if huggingface.is_pretrained_model(model):
            if any(name.count(".") > 1 for name in styles):
                huggingface.improve(model, styles)
            else:  # it names only the head
                styles = {}
        lstms = (name for name, module in model.named_modules() if isinstance(module, nn.LSTM))
        styles |= dict.fromkeys(lstms, plans.NAMED["colwise"])
    if not styles:
        reason = "it has no `tp_plan` for its layers, and `plan=` names none"
        raise audit.refusal(type(model).__name__, reason)
    plans.add_implied(model, styles)
    return styles


def _shardable(lists: list[BlockList]) -> list[str]:
    for name, obstacle in lists:
        if obstacle is not None:
            warn_once(f"{name} runs without sequence parallelism: {obstacle} may need all tokens")
    return [name for name, obstacle in lists if obstacle is None]


def _models(root: nn.Module, lists: list[BlockList]) -> list[str]:
    """The model, and the modules around its blocks."""
    names = {"", *(at for blocks in lists for at in structure.ancestors(blocks.name))}
    return [
        name for name in names if type(root.get_submodule(name)).forward is not nn.Module.forward
    ]
