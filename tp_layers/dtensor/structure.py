"""Finding, in a model's tree, where inputs can be shared and tokens can be sharded."""

from collections.abc import Callable, Container

from torch import nn

from tp_layers.dtensor import dense, experts
from tp_layers.dtensor.plan import (
    ON_HEADS,
    Style,
    Styles,
    child_of,
    is_column,
    is_experts,
    is_row,
    parent_of,
)
from tp_layers.kernels import torch_compat


def sharing_parents(model: nn.Module, styles: Styles, cuts: Container[str]) -> dict[str, list[str]]:
    """Each attention and MLP whose input goes straight to its Columns, and their short names."""
    found = {}
    for name in dict.fromkeys(parent_of(name) for name in styles if name):
        children = dict(model.get_submodule(name).named_children())
        own = {short: styles.get(child_of(name, short)) for short in children}
        columns = [short for short, style in own.items() if is_column(style)]
        rows = [short for short, style in own.items() if is_row(style)]
        if not columns or not rows or not all(_is_linear(children[s]) for s in columns + rows):
            continue
        # Between gathered Columns and their Row, norms on q and k work on whole tensors.
        gathered = all(getattr(own[short], "whole_features", False) for short in columns)
        others = [short for short, style in own.items() if style is None]
        others = [s for s in others if not (gathered and s[0] in "qkv" and "norm" in s)]
        unplanned = (_has_others(children[s], child_of(name, s), cuts) for s in others)
        if not any(unplanned) and not any("norm" in short for short in others):
            found[name] = columns
    return found


def block_lists(
    model: nn.Module, styles: Styles, parents: Container[str], cuts: Container[str]
) -> dict[str, str | None]:
    """The innermost lists in which every block has a Column and a Row, each with what keeps its
    tokens whole."""

    def has(block: str, test: Callable[[Style], bool]) -> bool:
        return any(
            name.startswith(f"{block}.") and test(style) and _is_linear(model.get_submodule(name))
            for name, style in styles.items()
        )

    found = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module):
            blocks = [child_of(name, short) for short in torch_compat.children(module)]
            if all(has(block, is_column) and has(block, is_row) for block in blocks):
                obstacles = (_obstacle(model, block, styles, parents, cuts) for block in blocks)
                repeated = name if len(set(module)) < len(module) else None
                obstacle = next(filter(None, obstacles), repeated)
                found[name] = obstacle and f"{obstacle} may need all tokens"
    return {a: found[a] for a in found if not any(b != a and is_within(b, a) for b in found)}


def models(root: nn.Module, lists: list[str]) -> list[str]:
    """The model, and the modules around its blocks."""
    names = sorted({"", *(at for blocks in lists for at in ancestors(blocks))})
    return [
        name for name in names if type(root.get_submodule(name)).forward is not nn.Module.forward
    ]


def units(model: nn.Module, styles: Styles) -> list[str]:
    """The attentions and MLPs: for each Column that leaves its features sharded, the nearest module
    that also holds a Row to take them. Outer ones come first."""
    linears = {
        name: style for name, style in styles.items() if _is_linear(model.get_submodule(name))
    }
    sharded = {name: s for name, s in linears.items() if not getattr(s, "whole_features", True)}
    with_rows = {at for name, style in sharded.items() if is_row(style) for at in ancestors(name)}
    found = {
        next((at for at in ancestors(name) if at in with_rows), "")
        for name, style in sharded.items()
        if is_column(style)
    }
    return sorted(found)


def ancestors(name: str) -> list[str]:
    """From the parent to the model itself."""
    found = []
    while name:
        name = parent_of(name)
        found.append(name)
    return found


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name.startswith(f"{ancestor}.")


def _obstacle(
    model: nn.Module, name: str, styles: Styles, parents: Container[str], cuts: Container[str]
) -> str | None:
    """A block may hold attentions, MLPs, experts, one MLP's own linears, and what treats each token
    alone: norms, dropout and activations. The audit checks that they do."""
    block = model.get_submodule(name)
    if _has_others(block, name, (), recurse=False) or type(block).forward is nn.Module.forward:
        return name
    children = {child_of(name, short): child for short, child in block.named_children()}
    own = [styles.get(child) for child in children]
    if sum(map(is_column, own)) > 2 or sum(map(is_row, own)) > 1:  # it attends by itself
        return name
    for full, child in children.items():
        if full in parents and _has_others(child, full, cuts, recurse=False):
            return full
        if full in parents or (styles.get(full) not in (None, ON_HEADS) and _is_linear(child)):
            continue
        if is_experts(styles.get(child_of(full, "experts"))) and experts.is_token_wise(child):
            continue
        is_simple = not [*child.children(), *child.buffers()]
        if not is_simple or any(parameter.dim() > 1 for parameter in child.parameters()):
            return full
    return None


def _is_linear(module: nn.Module) -> bool:
    return dense.is_linear(dense.base_of(module))


def _has_others(module: nn.Module, name: str, cuts: Container[str], recurse: bool = True) -> bool:
    """Whether it has parameters besides those that follow the heads."""
    return any(full not in cuts for full, _ in module.named_parameters(name, recurse))
