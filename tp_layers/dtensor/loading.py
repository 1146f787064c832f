"""Refusing shards that another rank saved.

`torch.save` writes the calling rank's shard of a DTensor, and the file claims to hold the whole.
Loaded on all ranks, it would give each of them that one shard.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_layers.dtensor import meshes
from tp_layers.kernels import torch_compat

CURE = (
    "Save and load on all ranks with torch.distributed.checkpoint or save_pretrained, or gather "
    "the state first: get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
)


def check_module(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`."""
    parameters = torch_compat.parameters(module).items()
    _check((prefix + name, state.get(prefix + name), parameter) for name, parameter in parameters)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    _check(
        (f"the optimizer's {key}", value, parameter)
        for parameter, state in optimizer.state.items()
        if isinstance(state, dict)
        for key, value in state.items()
    )


def _check(entries: Iterable[tuple[str, Any, Any]]) -> None:
    """For (name, what was loaded, its parameter). The rank that wrote the file raises too."""
    problems: dict[Any, str | None] = {}  # by group
    for name, loaded, parameter in entries:
        if not isinstance(loaded, DTensor) or not meshes.is_ours(parameter):
            continue
        if loaded.device_mesh is parameter.device_mesh:  # it comes from no file
            continue
        group = meshes.group_of_tensor(parameter)
        saved = _shard_index(loaded.device_mesh, loaded)
        if saved != _shard_index(parameter.device_mesh, loaded) and not problems.get(group):
            rank = torch_compat.rank_of(loaded.device_mesh)
            problems[group] = f"{name} holds only the shard of rank {rank}"
        problems.setdefault(group, None)
    for group, problem in problems.items():
        found = group.communicator.wire.exchange("loading a state dict", problem)
        if problem := next(filter(None, found), None):
            raise ValueError(f"{problem}, since torch.save writes one rank's part. {CURE}")


def _shard_index(mesh: DeviceMesh, tensor: DTensor) -> list[int]:
    pairs = zip(mesh.get_coordinate() or (), tensor.placements, strict=False)
    return [index for index, placement in pairs if not placement.is_replicate()]
