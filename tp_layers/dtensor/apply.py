"""Carrying out a ShardingPlan."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.dtensor import experts, huggingface, lora, meshes, randomness, readers, replicas
from tp_layers.dtensor.audit import Auditor
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.entries import Entries
from tp_layers.dtensor.newcomers import Newcomers
from tp_layers.dtensor.plan import Style, child_of, is_column, is_experts, parent_of
from tp_layers.dtensor.sequence import Region, open_in
from tp_layers.dtensor.sharding_plan import ShardingPlan
from tp_layers.dtensor.shared_input import share_input
from tp_layers.dtensor.stretch.blocks import pipeline_blocks
from tp_layers.dtensor.structure import is_within
from tp_layers.dtensor.survey import Place, place_of, set_place
from tp_layers.dtensor.wrapping import Method, wrap
from tp_layers.groups import group_of
from tp_layers.kernels import torch_compat


def apply(root: nn.Module, plan: ShardingPlan, mesh: DeviceMesh) -> None:
    """All ranks call this together."""
    sharder = _Sharder(plan, mesh)
    sharder.shard_model(root)
    meshes.add_whole_inputs(mesh)
    _share_buffers(root, mesh)
    randomness.share_generators(mesh)
    if huggingface.is_pretrained_model(root):
        huggingface.install(root, sharder.calls, plan.sharded_head is not None)

    # Last, since these wrappers must be the outermost.
    auditor = Auditor(sharder.group, sharder.calls, plan.head_sizes)
    newcomers = Newcomers(root, plan.styles, mesh, sharder.calls, sharder.shard_new_adapters)
    coupled = tuple(plan.units) if plan.decisions.is_coupled else ()
    entries = Entries(sharder.calls, mesh, auditor, newcomers.adopt, coupled)
    for name in plan.units:
        entries.add_unit(root.get_submodule(name), name)
    for name in plan.models:
        entries.add_model(root.get_submodule(name), name)


class _Sharder:
    """It holds no module, so it also serves a deep copy of the model."""

    def __init__(self, plan: ShardingPlan, mesh: DeviceMesh) -> None:
        self.plan = plan
        self.mesh = mesh
        self.group = group_of(mesh)
        self.calls = Calls(plan.seeds_dropout)
        self.regions = {name: Region(name, self.calls, self.group) for name in plan.regions}

    def shard_model(self, root: nn.Module) -> None:
        plan = self.plan
        modules = list(root.named_modules())
        self._shard_all(modules, lora.expanded(root, plan.styles), huggingface.head_of(root))
        for name, module in modules:
            self._bind_children(name, module)
            if name in plan.local_heads:
                self._tell_local_heads(name, module)
            region = self._region_of(name)
            if region is not None and is_experts(plan.styles.get(child_of(name, "experts"))):
                experts.take_shards(module, region)
        for name, columns in plan.parents.items():
            share_input(root.get_submodule(name), columns)
        for name, region in self.regions.items():
            region.install(list(root.get_submodule(name).children()))
        if self.group.size > 1:
            for name in plan.lists:
                pipeline_blocks(root, name, self.regions.get(name), self.calls, self.group)
        for owner in dict.fromkeys(map(parent_of, self.regions)):
            owned = [region for name, region in self.regions.items() if parent_of(name) == owner]
            open_in(root.get_submodule(owner), owned, self.calls)

    def shard_new_adapters(self, model: nn.Module, prefix: str) -> None:
        """Those that peft has added since `shard_model`."""
        lora.check_adapters(model)
        for name, adapted in model.named_modules(prefix=prefix):
            if not lora.is_adapted(adapted):
                continue
            lora.check_shapes(name, adapted)
            inside = list(adapted.named_modules(prefix=name))
            leaves = lora.leaves(name, adapted, self.plan.styles.get(name))
            self._shard_all([(at, m) for at, m in inside if place_of(m) is None], leaves, None)
            if name in self.plan.styles:
                lora.install(adapted, is_column(self.plan.styles[name]))
            self.calls.seeds_dropout |= self.group.size > 1 and randomness.has_dropout(adapted)

    def _shard_all(
        self, modules: Iterable[tuple[str, nn.Module]], leaves: dict[str, Style], head: object
    ) -> None:
        modules = list(modules)
        for name, module in modules:
            region = self._region_of(name)
            unit = self.plan.unit_around(name)
            set_place(module, Place(region is not None, unit, is_head=module is head))
            style = leaves.get(name)
            if style is None or isinstance(style, str):
                self._replicate(name, module, region)
                continue
            layer = style.apply(module, self.mesh)
            layer.name = name
            layer.calls = self.calls
            layer.region = region
            layer.unit = unit
            layer.takes_tokens = self.plan.takes_tokens(name)
        for name, module in modules:
            if lora.is_adapted(module) and name in self.plan.styles:
                lora.install(module, is_column(self.plan.styles[name]))

    def _region_of(self, name: str) -> Region | None:
        return next((r for at, r in self.regions.items() if is_within(name, at)), None)

    def _replicate(self, name: str, module: nn.Module, region: Region | None) -> None:
        shorts = [short for short, _ in module.named_parameters(recurse=False)]
        if not shorts:
            return
        unit = self.plan.unit_of(name)
        calls = self.calls
        sees_tokens = self.plan.sees_tokens(name)

        def has_own_heads() -> bool:
            return unit is not None and not calls.is_gathered(unit)

        def has_own_tokens() -> bool:
            return sees_tokens and region is not None and region.leading is not None

        sees_shards: Callable[[], bool]
        sees_shards = has_own_heads if self.plan.is_on_heads(name) else has_own_tokens
        planned = {short: self.plan.cuts.get(child_of(name, short)) for short in shorts}
        cuts = {short: cut for short, cut in planned.items() if cut is not None}
        replicas.replicate(module, self.mesh, sees_shards, cuts, has_own_heads)

    def _bind_children(self, name: str, module: nn.Module) -> None:
        """Not those in blocks further down, whose tokens are still whole when this starts."""
        below = [at for at in self.plan.lists if is_within(at, name)]
        children = [
            short
            for short in readers.may_read(module)
            if replicas.is_replica(module.get_submodule(short))
            and not any(is_within(child_of(name, short), at) for at in below)
        ]
        if children:
            replicas.bind_children(module, children)

    def _tell_local_heads(self, name: str, module: nn.Module) -> None:
        local_heads = self.plan.local_heads[name]
        unit = self.plan.unit_of(name)
        calls = self.calls
        rank = self.group.rank

        def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if calls.is_gathered(unit):
                return inner(self, *args, **kwargs)
            return local_heads.run(rank, inner, self, args, kwargs)

        wrap(module, forward)


def _share_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Onto the mesh's device, as the parameters went, with the first rank's values."""
    for module in model.modules():
        buffers = torch_compat.buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and not buffer.is_meta:
                buffers[name] = buffer.to(mesh.device_type).contiguous()
                as_bytes = buffers[name].view(-1).view(torch.uint8)
                dist.broadcast(as_bytes, group=mesh.get_group(), group_src=0)
