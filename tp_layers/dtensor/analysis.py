"""`analyse`: every guess about a model, and no change to it."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.dtensor import huggingface, lora
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.audit import refusal
from tp_layers.dtensor.plan import Decisions, is_column, is_row
from tp_layers.dtensor.rehearsal.hollow import undisturbed
from tp_layers.dtensor.rehearsal.search import Search
from tp_layers.dtensor.rehearsal.units import Unit
from tp_layers.dtensor.sharding_plan import ShardingPlan, layout_of
from tp_layers.kernels.settings import checked_codec


def analyse(
    model: nn.Module,
    mesh: DeviceMesh | int | None = None,
    plan: Mapping[str, Any] | ShardingPlan | None = None,
    *,
    sequence_parallel: bool = True,
    compress: str | None = None,
) -> ShardingPlan:
    """What `parallelize` would do with the same arguments. It changes and communicates nothing.

    `mesh` may also be a number of ranks. None: all ranks, or two if there is no process group.
    """
    checked_codec(compress)
    root = huggingface.without_peft(model)
    plans.check_unsharded(root)
    ranks = _ranks(mesh)
    if isinstance(plan, ShardingPlan):
        _check_fit(root, plan, ranks)
        decisions = plan.decisions
        sequence_parallel = sequence_parallel and plan.sequence_parallel
        compress = compress or plan.compress
    else:
        lora.check_adapters(root)
        decisions = _decide(root, plan, ranks)
    leaves = lora.expanded(root, decisions.styles)
    plans.check_styles(root, leaves, ranks, decisions.known)
    if (tie := plans.broken_tie(root, decisions)) is not None:
        raise refusal(tie[1], f"it is tied to {tie[0]}, which the plan shards another way")
    return ShardingPlan.of(root, decisions, ranks, sequence_parallel, compress)


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f'mesh must be a 1-D DeviceMesh, such as mesh["tp"]; got {mesh!r}')


def _ranks(mesh: Any) -> int:
    if mesh is None:
        return dist.get_world_size() if dist.is_initialized() else 2
    if type(mesh) is int and mesh > 0:
        return mesh
    check_mesh(mesh)
    return mesh.size()


def _check_fit(model: nn.Module, plan: ShardingPlan, ranks: int) -> None:
    if plan.ranks != ranks:
        reason = f"the plan is for {plan.ranks} ranks, and the mesh has {ranks}"
        raise refusal(type(model).__name__, f"{reason}; give `analyse` the same mesh")
    if plan.layout != layout_of(model):
        reason = f"the plan is for a {plan.model_name} with other parameters"
        raise refusal(type(model).__name__, f"{reason}; call `analyse` on this model")


def _decide(model: nn.Module, plan: Mapping[str, Any] | None, ranks: int) -> Decisions:
    is_rehearsed = huggingface.is_pretrained_model(model)
    if plan is None and is_rehearsed:
        with undisturbed():
            decisions = Search(model, ranks).decisions()
    else:
        patterns = (getattr(model, "tp_plan", None) or {}) if plan is None else plan
        decisions = plans.matched(model, patterns, ranks, strict=plan is not None)
        if plan is None:
            lstms = (name for name, module in model.named_modules() if isinstance(module, nn.LSTM))
            decisions.styles |= dict.fromkeys(lstms, plans.NAMED["colwise"])
        if is_rehearsed:
            with undisturbed():
                _refine(decisions, Search(model, ranks))
        plans.add_ties(model, decisions, ranks)
        plans.add_head_norms(model, decisions.styles, decisions.known)
        for name in decisions.latent:
            if name not in decisions.styles:
                raise refusal(name, "its attention cannot be divided; leave it out of the plan")
    if not decisions.styles and not decisions.notes:
        reason = "it has no `tp_plan` for its layers, and `plan=` names none"
        raise refusal(type(model).__name__, reason)
    if not decisions.styles:
        name, reason = next(iter(decisions.notes.items()))
        raise refusal(type(model).__name__, f"all of it would stay whole, as {name}: {reason}")
    return decisions


def _refine(given: Decisions, search: Search) -> None:
    """Where a plan divides a unit, the rehearsal knows by which heads and blocks."""

    def is_asked_for(unit: Unit) -> bool:
        styles = [given.styles.get(name) for name in unit.linears]
        if any(name in given.notes for name in unit.linears) or not is_row(styles[-1]):
            return False
        latent = {name for inner in unit.inner for name in search.recording.sources[inner]}
        needed = [given.styles.get(name) for name in unit.columns if name not in latent]
        return all(map(is_column, needed)) and not any(
            getattr(style, "whole_features", False) for style in styles
        )

    units = list(filter(is_asked_for, search.divided))
    if units != search.divided and search.decisions().is_coupled:
        return
    found = search.decisions(units)
    for unit in units:
        compress = getattr(given.styles[unit.row], "compress", None)
        for name in unit.linears:
            own = getattr(given.styles.get(name), "compress", compress)
            given.styles[name] = found.styles[name].compressing(own)  # type: ignore[union-attr]
    given.cuts |= found.cuts
    given.local_heads = found.local_heads
    given.known = found.known
    given.parents = found.parents
    given.obstacles = found.obstacles
    given.is_coupled = found.is_coupled
    given.shards_loss = found.shards_loss
