"""Which parameters are shards, and of which group.

The modules are asked, because a mark on a tensor is lost when it is replaced, as by `weight_norm`
or FSDP2.
"""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from tp_layers.groups import Ranks, group_of, members
from tp_layers.kernels.runtime.group import Group
from tp_layers.module import ShardedModule, owners_of


class Role(NamedTuple):
    is_shard: bool  # the ranks hold different parts, and not copies
    is_complete: bool  # backward leaves its whole gradient


def roles(parameters: list[Tensor], group: Ranks) -> tuple[Group, list[Role]]:
    """The group, which by default is that of the parameters' layers, and each parameter's role."""
    owners = owners_of(parameters)
    tp = (
        _common_group([module for module, _ in owners.values()])
        if group is None
        else group_of(group)
    )
    peers, found = members(tp), []
    for parameter in parameters:
        spans_peers = len(peers & _mesh_members(parameter)) > 1
        if (owner := owners.get(id(parameter))) is not None:
            found.append(_owned(parameter, *owner, spans_peers))
        elif spans_peers:  # as after `parallelize`: the DTensor itself stands for the whole
            found.append(Role(False, True))
        else:
            is_shard = getattr(parameter, "tensor_model_parallel", False)
            found.append(Role(is_shard, is_shard or getattr(parameter, "grad_is_complete", False)))
    return tp, found


def _owned(parameter: Tensor, module: ShardedModule, name: str, spans_peers: bool) -> Role:
    whole_shape, dim, blocks = module.shardings[name]
    what, group = f"{type(module).__name__}.{name}", module.group
    if spans_peers:
        raise ValueError(f"FSDP mixes the shards of {what}: give it the data-parallel ranks only")
    if dim is not None and group.size > 1:
        size = blocks * group.shares(whole_shape[dim] // blocks)[group.rank]
        if parameter.dim() != len(whole_shape) or parameter.shape[dim] != size:
            raise ValueError(
                f"{what} is sharded by dimension {dim}, but computed from a parameter of shape "
                f"{list(parameter.shape)}. For weight_norm, only dim={dim} gives the whole layer's"
            )
    return Role(dim is not None and group.size > 1, True)


def _common_group(modules: list[ShardedModule]) -> Group:
    groups = sorted({module.group for module in modules}, key=lambda group: -group.size)
    if len({frozenset(members(group)) for group in groups if group.size > 1}) > 1:
        raise ValueError("these layers are sharded over different ranks: pass each group's apart")
    return group_of(groups[0].communicator.wire.group if groups else None)


def _mesh_members(parameter: Tensor) -> set[int]:
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return set()
    return {rank for group in mesh.get_all_groups() for rank in dist.get_process_group_ranks(group)}
