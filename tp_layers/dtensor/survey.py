"""Finding code that the plan does not know, and that would be given shards.

A hook, or a module that was put in later, is written for the unsharded model. So where there is
one, the call keeps its activations whole.
"""

import functools
from typing import Any, NamedTuple

from torch import nn

from tp_layers.dtensor.wrapping import has_foreign_wrapper
from tp_layers.kernels import torch_compat

# These hooks do not look at values, or only in calls that keep them whole anyway.
_IDLE = ("tp_layers.", "transformers.utils.output_capturing")
_HARMLESS = (*_IDLE, "torch.distributed.", "torch.utils.module_tracker")


class Place(NamedTuple):
    """What is sharded where a module is called."""

    tokens: bool = False
    unit: str | None = None  # the attention or MLP whose features are
    is_new: bool = False  # it has parameters, and `parallelize` has not seen it
    is_head: bool = False  # it may leave its logits sharded


class Findings(NamedTuple):
    whole_tokens: bool
    gathered: tuple[str, ...]
    whole_logits: bool
    classes: int  # a hash of the modules' classes
    has_newcomers: bool


def place_of(module: nn.Module) -> Place | None:
    return vars(module).get("_tp_place")


def set_place(module: nn.Module, place: Place) -> None:
    vars(module)["_tp_place"] = place


def mark_unit(module: nn.Module, name: str) -> None:
    vars(module)["_tp_unit"] = name


def place_inside(module: nn.Module, place: Place) -> Place:
    """For the children that are put into a module later."""
    return Place(place.tokens, vars(module).get("_tp_unit", place.unit))


def survey(model: nn.Module, gather_all: bool = False) -> Findings:
    has_global_hooks = _any_foreign(torch_compat.global_call_hooks())
    needs_whole: list[Place] = []
    classes = []
    newcomers = []
    observed_heads = []

    def visit(module: nn.Module, outer: Place) -> None:
        children = [child for child in torch_compat.children(module).values() if child is not None]
        place = place_of(module)
        if place is None:  # such as a checkpoint wrapper around a block
            tokens = outer.tokens or any((place_of(child) or outer).tokens for child in children)
            place = Place(tokens, outer.unit, any(True for _ in module.parameters(False)))
        classes.append(type(module))
        if is_newcomer(module):
            newcomers.append(module)
        if place.tokens or place.unit is not None:
            if gather_all or has_global_hooks or place.is_new or _is_observed(module):
                needs_whole.append(place)
        elif place.is_head and (has_global_hooks or _is_observed(module)):
            observed_heads.append(module)
        for child in children:
            visit(child, place_inside(module, place))

    visit(model, Place())
    units = {place.unit for place in needs_whole if place.unit is not None}
    return Findings(
        whole_tokens=bool(needs_whole),
        gathered=tuple(sorted(units)),
        whole_logits=bool(observed_heads),
        classes=hash(tuple(classes)),
        has_newcomers=bool(newcomers),
    )


def is_newcomer(module: nn.Module) -> bool:
    """Whether it has a whole parameter, or is a new layer that was tied to a sharded one."""
    for parameter in torch_compat.parameters(module).values():
        if issubclass(type(parameter), nn.Parameter):  # isinstance would accept our DTensors
            return True
    return "_tp_layouts" not in vars(module) and isinstance(module, nn.Linear | nn.Embedding)


def _is_observed(module: nn.Module) -> bool:
    """Whether others' code sees what goes into the module and comes out of it."""
    return has_foreign_wrapper(module) or _any_foreign(torch_compat.call_hooks(module))


def has_hooks(module: nn.Module | None) -> bool:
    """Whether others' code runs around its calls, even FSDP's. None: around every module's."""
    tables = torch_compat.global_call_hooks() if module is None else torch_compat.call_hooks(module)
    if any(tables) and any(_is_foreign(h, _IDLE) for table in tables for h in table.values()):
        return True
    return module is not None and has_foreign_wrapper(module)


def _any_foreign(tables: tuple[dict[int, Any], ...]) -> bool:
    return any(tables) and any(_is_foreign(hook) for table in tables for hook in table.values())


def _is_foreign(hook: Any, harmless: tuple[str, ...] = _HARMLESS) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return not (getattr(hook, "__module__", None) or "").startswith(harmless)
