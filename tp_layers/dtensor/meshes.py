"""Telling our DTensors from the program's others.

Whatever is computed from a DTensor keeps nothing of it but its mesh. So a tensor is ours if its
mesh is one that we have sharded over, or FSDP's combination of that with the data-parallel ranks.
"""

import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_layers.groups import group_of
from tp_layers.kernels.runtime.group import Group

# For each process group, the names that our meshes give to it.
_names: "weakref.WeakKeyDictionary[dist.ProcessGroup, set[str | None]]" = (
    weakref.WeakKeyDictionary()
)


# Those of `parallelize`, whose ranks hold equal plain tensors outside the model.
_with_whole_inputs: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def add_whole_inputs(mesh: DeviceMesh) -> None:
    _with_whole_inputs.add(mesh.get_group())


def has_whole_inputs(tensor: DTensor) -> bool:
    mesh = tensor.device_mesh
    return mesh.ndim == 1 and mesh.get_group() in _with_whole_inputs


def add(mesh: DeviceMesh) -> None:
    _names.setdefault(mesh.get_group(), set()).add(_name(mesh, 0))


def is_ours(tensor: Any) -> bool:
    return isinstance(tensor, DTensor) and _our_group(tensor.device_mesh) is not None


def group_of_tensor(tensor: DTensor) -> Group:
    """The tensor-parallel ranks of one of ours."""
    return group_of(_our_group(tensor.device_mesh))


def _our_group(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    for dim in range(mesh.ndim):
        try:
            group = mesh.get_group(dim)
        except (RuntimeError, ValueError, AssertionError):  # it was saved by another run
            return None
        if isinstance(group, dist.ProcessGroup) and _name(mesh, dim) in _names.get(group, ()):
            return group
    return None


def _name(mesh: DeviceMesh, dim: int) -> str | None:
    return mesh.mesh_dim_names and mesh.mesh_dim_names[dim]  # type: ignore[return-value]
