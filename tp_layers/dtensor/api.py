"""`parallelize`."""

import zlib
from collections.abc import Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ParallelStyle

from tp_layers.dtensor import huggingface
from tp_layers.dtensor.analysis import analyse, check_mesh
from tp_layers.dtensor.apply import apply
from tp_layers.dtensor.sharding_plan import ShardingPlan
from tp_layers.dtensor.trainers import hooks
from tp_layers.kernels.errors import RankMismatchError, warn_once
from tp_layers.kernels.log import say_once

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model,
    mesh: DeviceMesh | None = None,
    plan: Mapping[str, ParallelStyle | str] | ShardingPlan | None = None,
    *,
    sequence_parallel: bool = True,
    compress: str | None = None,
) -> _Model:
    """Shards `model` in place, and returns it. All ranks call this together.

    Afterwards they pass the same batch, and each gets the unsharded model's output and complete
    gradients. They start from the first rank's weights and random state.

    mesh                a 1-D DeviceMesh. None: all ranks
    plan                styles, or transformers' names for them, by module pattern, or what
                        `analyse` returned. None: a transformers model's is inferred, and any
                        other's is its `tp_plan` and its LSTMs
    sequence_parallel   also shard the tokens between the layers, in the model's list of blocks
    compress            "int8": the linear layers send activations and their gradients in 8 bits
    """
    mesh = _checked_mesh(mesh)
    plan = analyse(model, mesh, plan, sequence_parallel=sequence_parallel, compress=compress)
    _check_agreement(plan, mesh)

    # Nothing has changed so far, so a refused model is still whole.
    apply(huggingface.without_peft(model), plan, mesh)
    hooks.install()
    say_once(f"{plan.summary}. `print(tp_layers.analyse(model))`, before this call, says which")
    for name, obstacle in plan.lists.items():
        if obstacle is not None and plan.sequence_parallel and plan.ranks > 1:
            warn_once(f"{name} runs without sequence parallelism: {obstacle}")
    return model


def _check_agreement(plan: ShardingPlan, mesh: DeviceMesh) -> None:
    own = plan.summary, zlib.crc32(f"{plan.layout} {plan.regions} {plan.entries}".encode())
    everyones = [own] * mesh.size()
    dist.all_gather_object(everyones, own, mesh.get_group())
    for rank, other in enumerate(everyones):
        if other != everyones[0]:
            raise RankMismatchError(
                f"ranks 0 and {rank} would shard different models, or by different plans: "
                f"{everyones[0][0]}; {other[0]}"
            )


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            raise RuntimeError("parallelize needs a mesh, or torch.distributed.init_process_group")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        on_cpu = accelerator is None or dist.get_backend() == "gloo"
        device_type = "cpu" if on_cpu else accelerator.type  # type: ignore[union-attr]
        with torch.device("cpu"):  # the caller may be building on the meta device
            # By its name, this mesh is unequal to any other of the program's: see meshes.py.
            size = dist.get_world_size()
            return init_device_mesh(device_type, (size,), mesh_dim_names=("tp_layers",))
    check_mesh(mesh)
    return mesh
