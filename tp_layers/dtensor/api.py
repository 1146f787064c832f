"""`parallelize`."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ParallelStyle

from tp_layers.dtensor import audit, huggingface, lora, randomness, replicas, structure
from tp_layers.dtensor import plan as plans
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.plan import ON_HEADS, Styles, parent_of
from tp_layers.dtensor.sequence import Region
from tp_layers.dtensor.shared_input import share_input
from tp_layers.groups import group_of
from tp_layers.kernels.errors import warn_once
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
                        model's `tp_plan`, and its LSTMs
    sequence_parallel   also shard the tokens between the layers, in the model's list of blocks
    compress            "int8": the linear layers send activations and their gradients in 8 bits
    """
    checked_codec(compress)
    root = huggingface.without_peft(model)
    plans.check_unsharded(root)
    mesh = _checked_mesh(mesh)
    styles = _styles(root, plan)
    leaves = lora.expanded(root, styles)
    plans.check(root, leaves, mesh.size())
    parents = structure.sharing_parents(root, styles)
    lists = _block_lists(root, styles, parents) if sequence_parallel and mesh.size() > 1 else []

    # Nothing has changed so far, so a refused model is still whole.
    group, seeds_dropout = group_of(mesh), mesh.size() > 1 and randomness.has_dropout(root)
    regions = {name: Region(name, group, seeds_dropout) for name in lists}

    def region_of(name: str) -> Region | None:
        return next((r for at, r in regions.items() if structure.is_within(name, at)), None)

    # A list's own blocks are given shards, even if they look like an attention or an MLP.
    parents = {name: columns for name, columns in parents.items() if parent_of(name) not in regions}
    read_by_parents = {held for m in root.modules() for held in replicas.holders(m)[1:]}
    for name, module in list(root.named_modules()):
        style = leaves.get(name)
        if style is not None and not isinstance(style, str):
            style.compressing(compress)._apply(module, mesh)
            layer = layer_of(module)
            layer.name, layer.region, layer.seeds_dropout = name, region_of(name), seeds_dropout
            layer.takes_tokens = _outside_adapter(name, styles) not in parents
        elif module not in read_by_parents and _holds_parameters(module):
            replicas.replicate(
                module, mesh, group, _sees_shards(name, styles, parents, region_of(name))
            )
    for name, style in styles.items():
        if lora.is_adapted(module := root.get_submodule(name)):
            lora.install(module, plans.is_column(style))
    for name, columns in parents.items():
        share_input(root.get_submodule(name), columns, region_of(name))
    for name, region in regions.items():
        region.install(
            root.get_submodule(parent_of(name)), list(root.get_submodule(name).children())
        )
    _share_buffers(root, mesh)
    randomness.share_generators(mesh)
    if huggingface.is_pretrained_model(root):
        huggingface.install(root, mesh.size(), plan is None)
    if mesh.size() > 1:
        audit.watch_first_calls(root, seeds_dropout)
    lora.refuse_late_adapters(root)
    return model


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            raise RuntimeError("parallelize needs a mesh, or torch.distributed.init_process_group")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        on_cpu = accelerator is None or dist.get_backend() == "gloo"
        with torch.device("cpu"):  # the caller may be building on the meta device
            return init_device_mesh("cpu" if on_cpu else accelerator.type, (dist.get_world_size(),))  # type: ignore[union-attr]
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f'mesh must be a 1-D DeviceMesh, such as mesh["tp"]; got {mesh!r}')
    return mesh


def _styles(model: nn.Module, plan: Mapping[str, Any] | None) -> Styles:
    if plan is not None:
        styles = plans.matched(model, plan, strict=True)
    else:
        styles = plans.matched(model, getattr(model, "tp_plan", None) or {}, strict=False)
        if huggingface.is_pretrained_model(model):
            if any(name.count(".") > 1 for name in styles):
                huggingface.improve(model, styles)
            else:  # it names only the head
                styles = {}
        lstms = (name for name, module in model.named_modules() if isinstance(module, nn.LSTM))
        styles |= dict.fromkeys(lstms, plans.NAMED["colwise"])
    if not styles:
        reason = "it has no `tp_plan` for its layers, and `plan=` names none"
        raise audit.refusal(type(model).__name__, reason)
    plans.add_implied(model, styles)
    return styles


def _block_lists(model: nn.Module, styles: Styles, parents: dict[str, list[str]]) -> list[str]:
    found = structure.block_lists(model, styles, parents)
    for name, obstacle in found:
        if obstacle is not None:
            warn_once(f"{name} runs without sequence parallelism: {obstacle} may need all tokens")
    return [name for name, obstacle in found if obstacle is None]


def _outside_adapter(name: str, styles: Styles) -> str:
    """The parent of the planned layer that `name` is, or is part of."""
    while name and name not in styles:
        name = parent_of(name)
    return parent_of(name)


def _holds_parameters(module: nn.Module) -> bool:
    return any(list(holder.parameters(recurse=False)) for holder in replicas.holders(module))


def _sees_shards(
    name: str, styles: Styles, parents: dict[str, list[str]], region: Region | None
) -> Callable[[], bool]:
    if any(style == ON_HEADS and f"{name}.".startswith(f"{at}.") for at, style in styles.items()):
        return lambda: True
    if region is None or parent_of(name) in parents:  # in an attention, tokens are whole
        return lambda: False
    return lambda: region.leading is not None


def _share_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Onto the mesh's device, as the parameters went, with the first rank's values."""
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                shared = module._buffers[name] = buffer.to(mesh.device_type).contiguous()
                dist.broadcast(
                    shared.view(-1).view(torch.uint8), group=mesh.get_group(), group_src=0
                )
