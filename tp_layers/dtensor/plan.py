"""From patterns and style names to a style for each module, or a refusal. Nothing is changed."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tp_layers.dtensor import dense, experts
from tp_layers.dtensor.audit import refusal
from tp_layers.dtensor.local_heads import LocalHeads
from tp_layers.dtensor.shares import Cut, of_blocks
from tp_layers.dtensor.styles import ExpertParallel, FusedColwiseParallel, FusedRowwiseParallel
from tp_layers.module import ShardedModule

ON_HEADS = "replicated_with_grad_allreduce"  # whole on every rank, and applied to its own heads
EXPERTS = "ep_dispatch_experts"
Style = FusedColwiseParallel | FusedRowwiseParallel | ExpertParallel | str
Styles = dict[str, Style]  # by the module's full name

# transformers' names.
NAMED: Styles = {
    "colwise": FusedColwiseParallel(),
    "colwise_gather_output": FusedColwiseParallel(output_layouts=Replicate()),
    "packed_colwise": FusedColwiseParallel(blocks=2),
    "rowwise": FusedRowwiseParallel(),
    "rowwise_split_input": FusedRowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": FusedRowwiseParallel(),
    ON_HEADS: ON_HEADS,
    EXPERTS: ExpertParallel(),
}
_SYNONYMS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    # Whole heads for each rank, which is how a rehearsal divides any attention.
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
}
_LATENT = "mla_kv_a_proj"
_NO_STYLE = ("replicate", "keep_full_weight", "local_params", _LATENT)
# For a bare parameter [..., in, out]: the dimension, and the number of blocks in it.
_CUTS = {
    "colwise": (-2, 1),
    "rowwise": (-1, 1),
    "packed_colwise": (-2, 2),
    "packed_rowwise": (-1, 2),
}


@dataclass
class Decisions:
    """What a plan says, or a rehearsal finds. Modules and parameters go by their full names."""

    styles: Styles = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # why a module is not sharded, or gathers
    cuts: dict[str, Cut] = field(default_factory=dict)
    latent: list[str] = field(default_factory=list)  # layers that only a rehearsal can place
    # The rest comes from a rehearsal.
    local_heads: dict[str, LocalHeads] = field(default_factory=dict)
    known: set[str] = field(default_factory=set)  # the parents of its units' layers
    parents: dict[str, list[str]] = field(default_factory=dict)  # as in ShardingPlan, among those
    obstacles: dict[str, str] = field(default_factory=dict)  # to sharding a list's tokens
    is_coupled: bool = False  # an attention hands its own heads to another
    shards_loss: bool = True


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def child_of(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def is_column(style: Style | None) -> bool:
    return isinstance(style, FusedColwiseParallel)


def is_row(style: Style | None) -> bool:
    return isinstance(style, FusedRowwiseParallel)


def is_experts(style: Style | None) -> bool:
    return isinstance(style, ExpertParallel)


def matched(model: nn.Module, plan: Mapping[str, Any], ranks: int, strict: bool) -> Decisions:
    """With `strict`, a pattern must match. A model's own plan also covers its other variants."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    decisions = Decisions()
    for pattern, style in plan.items():
        names = matching([*modules, *parameters], pattern)
        if strict and not names:
            raise ValueError(f"the plan's pattern {pattern!r} matches no module")
        for name in names:
            owner = name if name in modules else parent_of(name)
            if style in _NO_STYLE:
                decisions.styles.pop(name, None)
                if style == _LATENT:
                    decisions.latent.append(name)
                elif style != "local_params":
                    decisions.notes[name] = "the plan says so"
            elif experts.is_experts(modules[owner]):  # dealt out whole, however the plan cuts each
                decisions.styles[owner] = NAMED[EXPERTS]
            elif name in modules:
                decisions.styles[name] = _style(name, style)
            else:
                decisions.cuts[name] = _cut(name, modules[owner], style, ranks)
    return decisions


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if _matches(name, pattern)]


def _cut(name: str, owner: nn.Module, style: Any, ranks: int) -> Cut:
    if dense.is_linear(owner) or isinstance(owner, nn.Embedding):
        raise refusal(name, "the plan shards a bare parameter of a layer; name the layer")
    if style == ON_HEADS:
        return Cut()
    if style not in _CUTS:
        raise refusal(name, f"a bare parameter's style must be one of {', '.join(_CUTS)}")
    shape = owner.get_parameter(name.rpartition(".")[2]).shape
    dim, blocks = _CUTS[style]
    dim = max(0, len(shape) + dim)
    return Cut(dim, of_blocks([shape[dim] // blocks] * blocks, ranks))


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    if not name:  # the model itself, which no wildcard means
        return not pattern
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _style(name: str, style: Any) -> Style:
    if isinstance(style, str) and (known := NAMED.get(_SYNONYMS.get(style, style))):
        return known
    if type(style) in (ColwiseParallel, RowwiseParallel):
        kind = FusedColwiseParallel if type(style) is ColwiseParallel else FusedRowwiseParallel
        style = kind(
            input_layouts=style.input_layouts[0],
            output_layouts=style.output_layouts[0],
            use_local_output=style.use_local_output,
        )
    if not isinstance(style, FusedColwiseParallel | FusedRowwiseParallel):
        raise refusal(name, f"its style is {style!r}, and the known ones are {', '.join(NAMED)}")
    if style.sequence_dim is not None or not style.use_local_output:
        reason = "`parallelize` lays out the sequence itself; use `parallelize_module` to choose"
        raise refusal(name, reason)
    return style


def head_size(module: nn.Module) -> int | None:
    sizes = (getattr(module, name, None) for name in ("head_dim", "head_size"))
    return next((size for size in sizes if isinstance(size, int)), None)


def add_ties(model: nn.Module, decisions: Decisions, ranks: int) -> None:
    """Plans leave out the other half of a tied embedding, and other names for a head's bias."""
    styles = decisions.styles
    for names in _users(model):
        if not any(sharded_dim(model, name, styles, decisions.cuts) == 0 for name in names):
            continue
        for name in names:
            module = dense.base_of(model.get_submodule(_layer_with(name)))
            if isinstance(module, nn.Embedding):
                styles.setdefault(_layer_with(name), NAMED["embedding_rowwise"])
            elif dense.is_linear(module):
                styles.setdefault(_layer_with(name), NAMED["colwise_gather_output"])
            elif _layer_with(name) not in styles:
                decisions.cuts[name] = Cut(0, of_blocks([len(model.get_parameter(name))], ranks))


def add_head_norms(model: nn.Module, styles: Styles, known: Container[str] = ()) -> None:
    """Plans leave out these too. A rehearsal has found those of the `known` attentions."""
    for parent in _attentions(model, styles):
        attention = model.get_submodule(parent)
        for short, child in attention.named_children():
            shapes = {tuple(parameter.shape) for parameter in child.parameters()}
            if parent in known or not shapes or "norm" not in short or short[0] not in "qkv":
                continue
            if shapes == {(head_size(attention),)}:
                styles.setdefault(child_of(parent, short), ON_HEADS)
            else:
                reason = "its weights span all heads; use 'colwise_gather_output' before it"
                raise refusal(child_of(parent, short), reason)


def _attentions(model: nn.Module, styles: Styles) -> list[str]:
    """The modules with heads, whose Columns leave each rank a part of them."""
    parents = [
        parent_of(name)
        for name, style in styles.items()
        if isinstance(style, FusedColwiseParallel) and not style.whole_features
    ]
    return [name for name in dict.fromkeys(parents) if head_size(model.get_submodule(name))]


def _users(model: nn.Module) -> list[list[str]]:
    """The names of each tied parameter. A module that stands in two places has one name."""
    names = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, False, remove_duplicate=False):
            names[id(parameter)].append(name)
    return [tied for tied in names.values() if len(tied) > 1]


def _layer_with(parameter: str) -> str:
    return parent_of(parameter).removesuffix(".base_layer")


def sharded_dim(
    model: nn.Module, parameter: str, styles: Styles, cuts: Mapping[str, Cut]
) -> int | None:
    if parameter in cuts:
        return cuts[parameter].dim
    style = styles.get(parent_of(parameter)) or styles.get(_layer_with(parameter))
    if style is None or isinstance(style, str):
        return None
    module = model.get_submodule(parent_of(parameter))
    if not dense.is_linear(module):
        return 0
    if parameter.endswith("bias"):
        return 0 if is_column(style) else None
    return int(is_row(style) != dense.is_transposed(module))


def broken_tie(model: nn.Module, decisions: Decisions) -> tuple[str, str] | None:
    """Two names of one parameter, which would shard it in two ways."""
    for names in _users(model):
        dims = [sharded_dim(model, name, decisions.styles, decisions.cuts) for name in names]
        for name, dim in zip(names, dims, strict=True):
            if dim != dims[0]:
                return names[0], name
    return None


def check_unsharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        parameters = list(module.parameters(recurse=False))
        if isinstance(module, ShardedModule) or any(isinstance(p, DTensor) for p in parameters):
            raise refusal(name, "it is sharded already; `parallelize` comes once, and before FSDP")
        if any(map(nn.parameter.is_lazy, parameters)):
            raise refusal(name, "it is lazy, and has no shape until the model has run")


def check_styles(model: nn.Module, styles: Styles, ranks: int, known: Container[str] = ()) -> None:
    for name, style in styles.items():
        module = model.get_submodule(name)
        around = parent_of(name.removesuffix(".base_layer"))
        parent = model.get_submodule(around)
        if not isinstance(style, str) and (reason := style.why_not(module, ranks)):
            raise refusal(name, reason)
        if isinstance(parent, nn.MultiheadAttention):
            raise refusal(name, "nn.MultiheadAttention reads its weight without calling it")
        if isinstance(style, FusedColwiseParallel) and dense.is_linear(module):
            size = None if style.whole_features or around in known else head_size(parent)
            for features in style.block_sizes(module):
                if size and features % size == 0 and features % (size * ranks):
                    raise refusal(
                        name, f"its {features // size} heads do not divide over {ranks} ranks"
                    )
