"""What `group=` may be: a ProcessGroup, a 1-D DeviceMesh, or None for the default."""

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.kernels.runtime import group as kernels
from tp_layers.kernels.runtime.group import Group

Ranks = ProcessGroup | DeviceMesh | None


def _process_group(group: Ranks) -> ProcessGroup | None:
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise ValueError(
            f'group must be a 1-D mesh, such as mesh["tp"]; got {group.ndim} dimensions'
        )
    return group.get_group()


def group_of(
    group: Ranks, backend: str | None = None, chunks: int | None = None, compress: str | None = None
) -> Group:
    return kernels.group_of(_process_group(group), backend, chunks, compress)


def group_for_call(
    group: Ranks, backend: str | None, chunks: int | None, compress: str | None
) -> Group:
    return kernels.group_for_call(_process_group(group), backend, chunks, compress)


def members(group: Group) -> set[int]:
    """The global ranks of a group with peers, and none for a process by itself."""
    if group.size == 1:
        return set()
    return set(dist.get_process_group_ranks(group.communicator.wire.group))
