"""From patterns and style names to a style for each module, or a refusal. Nothing is changed."""

from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from tp_layers.dtensor.audit import refusal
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
# The plans of transformers 5.0 say this.
_SYNONYMS = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}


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


def matched(model: nn.Module, plan: Mapping[str, Any], strict: bool) -> Styles:
    """With `strict`, a pattern must match. A model's own plan also covers its other variants."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    styles: Styles = {}
    for pattern, style in plan.items():
        if found := [name for name in parameters if _matches(name, pattern)]:
            raise refusal(found[0], "the plan shards a bare parameter, and only modules can be")
        names = [name for name in modules if _matches(name, pattern)]
        if strict and not names:
            raise ValueError(f"the plan's pattern {pattern!r} matches no module")
        styles |= {name: _style(name, style) for name in names}
    return styles


def without(plan: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """The patterns that match none of `names`."""
    return {key: style for key, style in plan.items() if not any(_matches(n, key) for n in names)}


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


def add_implied(model: nn.Module, styles: Styles) -> None:
    """What plans leave out: the other half of tied embeddings, and norms on heads."""
    for names in _users(model).values():
        owners = [parent_of(name) for name in names]
        if any(_cut(model, name, styles) == 0 for name in names):
            for owner in set(owners) - set(styles):
                is_table = isinstance(model.get_submodule(owner), nn.Embedding)
                styles[owner] = NAMED["embedding_rowwise" if is_table else "colwise_gather_output"]
    for parent in _attentions(model, styles):
        attention = model.get_submodule(parent)
        for short, child in attention.named_children():
            shapes = {tuple(parameter.shape) for parameter in child.parameters()}
            if not shapes or "norm" not in short or short[0] not in "qkv":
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


def _users(model: nn.Module) -> dict[int, list[str]]:
    """The names of each parameter."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return names


def _cut(model: nn.Module, parameter: str, styles: Styles) -> int | None:
    """The dimension by which a parameter will be sharded."""
    owner = parent_of(parameter)
    if is_row(styles.get(owner)) and isinstance(model.get_submodule(owner), nn.Linear):
        return 1 if parameter.endswith("weight") else None
    return 0 if is_column(styles.get(owner)) or is_row(styles.get(owner)) else None


def check_unsharded(model: nn.Module) -> None:
    for name, module in model.named_modules():
        parameters = list(module.parameters(recurse=False))
        if isinstance(module, ShardedModule) or any(isinstance(p, DTensor) for p in parameters):
            raise refusal(name, "it is sharded already; `parallelize` comes once, and before FSDP")
        if any(map(nn.parameter.is_lazy, parameters)):
            raise refusal(name, "it is lazy, and has no shape until the model has run")


def check(model: nn.Module, styles: Styles, ranks: int) -> None:
    for name, style in styles.items():
        module = model.get_submodule(name)
        parent = model.get_submodule(parent_of(name.removesuffix(".base_layer")))
        if not isinstance(style, str) and (reason := style.why_not(module, ranks)):
            raise refusal(name, reason)
        if isinstance(parent, nn.MultiheadAttention):
            raise refusal(name, "nn.MultiheadAttention reads its weight without calling it")
        if isinstance(style, FusedColwiseParallel) and isinstance(module, nn.Linear):
            size = None if style.whole_features else head_size(parent)
            for features in style.block_sizes(module):
                if size and features % size == 0 and features % (size * ranks):
                    raise refusal(
                        name, f"its {features // size} heads do not divide over {ranks} ranks"
                    )
    for first, *others in _users(model).values():
        for other in others:
            if _cut(model, first, styles) != _cut(model, other, styles):
                raise refusal(other, f"it is tied to {first}, which the plan shards another way")
