"""`parallelize`."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ParallelStyle

from tp_layers.dtensor import experts, huggingface, lora, randomness, replicas, structure
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.analysis import Analysis, analyse
from tp_layers.dtensor.audit import Auditor
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.entries import Entries
from tp_layers.dtensor.newcomers import Newcomers
from tp_layers.dtensor.plan import parent_of
from tp_layers.dtensor.sequence import Region, open_in
from tp_layers.dtensor.shared_input import share_input
from tp_layers.dtensor.stretch.blocks import pipeline_blocks
from tp_layers.dtensor.survey import Place, set_place
from tp_layers.groups import group_of
from tp_layers.kernels import torch_compat
from tp_layers.kernels.settings import checked_codec

_Model = TypeVar("_Model", bound=nn.Module)


def parallelize(
    model: _Model,
    mesh: DeviceMesh | None = None,
    plan: Mapping[str, ParallelStyle | str] | None = None,
    *,
    sequence_parallel: bool = True,
    compress: str | None = None,
) -> _Model:
    """Shards `model` in place, and returns it. All ranks call this together.

    Afterwards they pass the same batch, and each gets the unsharded model's output and complete
    gradients. They start from the first rank's weights and random state.

    mesh                a 1-D DeviceMesh. None: all ranks
    plan                styles, or transformers' names for them, by module pattern. None: the
                        model's `tp_plan`, its experts and its LSTMs
    sequence_parallel   also shard the tokens between the layers, in the model's list of blocks
    compress            "int8": the linear layers send activations and their gradients in 8 bits
    """
    checked_codec(compress)
    root = huggingface.without_peft(model)
    plans.check_unsharded(root)
    mesh = _checked_mesh(mesh)
    analysis = analyse(root, plan, mesh.size(), sequence_parallel, compress)

    # Nothing has changed so far, so a refused model is still whole.
    calls = Calls()
    _shard_modules(root, analysis, mesh, calls)
    _share_buffers(root, mesh)
    randomness.share_generators(mesh)
    if huggingface.is_pretrained_model(root):
        huggingface.install(root, calls, mesh.size(), plan is None)
    _guard_entries(root, analysis, mesh, calls)
    return model


def _shard_modules(root: nn.Module, analysis: Analysis, mesh: DeviceMesh, calls: Calls) -> None:
    group = group_of(mesh)
    seeds_dropout = analysis.seeds_dropout
    regions = {name: Region(name, calls, group, seeds_dropout) for name in analysis.regions}
    read_by_parents = {held for m in root.modules() for held in replicas.holders(m)[1:]}
    head = huggingface.head_of(root)
    for name, module in list(root.named_modules()):
        region = next((r for at, r in regions.items() if structure.is_within(name, at)), None)
        unit = analysis.unit_around(name)
        set_place(module, Place(region is not None, unit, is_head=module is head))
        style = analysis.leaves.get(name)
        if style is not None and not isinstance(style, str):
            layer = style.apply(module, mesh)
            layer.name = name
            layer.calls = calls
            layer.region = region
            layer.unit = unit
            layer.seeds_dropout = seeds_dropout
            layer.takes_tokens = analysis.takes_tokens(name)
            if region is not None and plans.is_experts(style):
                experts.take_shards(root.get_submodule(parent_of(name)), region)
        elif module not in read_by_parents and replicas.holds_parameters(module):
            replicas.replicate(module, mesh, group, _sees_shards(name, analysis, region, calls))
    for name, style in analysis.styles.items():
        if lora.is_adapted(module := root.get_submodule(name)):
            lora.install(module, plans.is_column(style))
    for name, columns in analysis.parents.items():
        share_input(root.get_submodule(name), columns)
    for name, region in regions.items():
        region.install(list(root.get_submodule(name).children()))
    if group.size > 1:
        for name in analysis.lists:
            pipeline_blocks(root, name, regions.get(name), calls, group)
    for owner in dict.fromkeys(map(parent_of, regions)):
        owned = [region for name, region in regions.items() if parent_of(name) == owner]
        open_in(root.get_submodule(owner), owned, calls)


def _guard_entries(root: nn.Module, analysis: Analysis, mesh: DeviceMesh, calls: Calls) -> None:
    """Last, since these wrappers must be the outermost."""
    auditor = Auditor(group_of(mesh), analysis.seeds_dropout, analysis.head_sizes)
    newcomers = Newcomers(root, analysis.styles, mesh, calls, analysis.seeds_dropout)
    entries = Entries(calls, mesh, auditor, newcomers.adopt)
    for name in analysis.units:
        entries.add_unit(root.get_submodule(name), name)
    for name in analysis.models:
        entries.add_model(root.get_submodule(name), name)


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
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f'mesh must be a 1-D DeviceMesh, such as mesh["tp"]; got {mesh!r}')
    return mesh


def _sees_shards(
    name: str, analysis: Analysis, region: Region | None, calls: Calls
) -> Callable[[], bool]:
    """Whether a replicated module is applied to this rank's heads or tokens alone."""
    if analysis.is_on_heads(name):
        unit = analysis.unit_around(name)
        return lambda: not calls.is_gathered(unit)
    if region is None or parent_of(name) in analysis.parents:  # in an attention, tokens are whole
        return lambda: False
    return lambda: region.leading is not None


def _share_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Onto the mesh's device, as the parameters went, with the first rank's values."""
    for module in model.modules():
        for name, buffer in torch_compat.buffers(module).items():
            if buffer is not None and not buffer.is_meta:
                shared = torch_compat.buffers(module)[name] = buffer.to(
                    mesh.device_type
                ).contiguous()
                dist.broadcast(
                    shared.view(-1).view(torch.uint8), group=mesh.get_group(), group_src=0
                )
