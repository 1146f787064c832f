"""Parameters as DTensors, and as the plain tensors that a forward pass computes on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from tp_layers.dtensor import loading, meshes, optimizers, whole_values
from tp_layers.dtensor.successors import current, hand_over
from tp_layers.dtensor.wrapping import Method, wrap_method
from tp_layers.kernels import torch_compat


def distribute(
    module: nn.Module, name: str, mesh: DeviceMesh, placement: Placement, source: int | None = 0
) -> None:
    """Replaces a parameter by a DTensor of rank `source`'s values. Tied parameters stay tied."""
    if (whole := torch_compat.parameters(module).get(name)) is None:
        return
    whole = current(whole)
    if not isinstance(whole, DTensor):
        tensor: Any = distribute_tensor(whole.detach(), mesh, [placement], src_data_rank=source)
        if torch_compat.is_view(torch_compat.local_tensor(tensor)) and placement.is_shard():
            tensor = tensor.clone()  # or it would keep the whole alive
        setattr(module, name, nn.Parameter(tensor, whole.requires_grad))
        hand_over(whole, module, name)
    elif (whole.device_mesh, whole.placements) == (mesh, (placement,)):
        setattr(module, name, whole)
    else:
        raise ValueError(
            f"{type(module).__name__}.{name} needs placement {placement}, but it is tied to a "
            f"parameter with {whole.placements[0]}, or has been sharded already"
        )
    if not layouts_of(module):
        module.register_load_state_dict_pre_hook(loading.check_module)
    vars(module)["_tp_layouts"] = layouts_of(module) | {name: (whole.shape, placement)}
    meshes.add(mesh)
    whole_values.install()
    optimizers.watch()


def layouts_of(module: nn.Module) -> dict[str, tuple[torch.Size, Placement]]:
    """The whole shape and the placement that each of its parameters was given."""
    return vars(module).get("_tp_layouts", {})


def local(parameter: Any, placement: Placement) -> Any:
    """This rank's part of a parameter. Its gradient must be complete."""
    if not isinstance(parameter, DTensor):
        return parameter
    if parameter.device_mesh.ndim > 1:
        raise RuntimeError(
            "FSDP has not gathered this parameter: call the model, not its `forward`, and give "
            "`fully_shard` whole blocks, since projections that share an input run together"
        )
    if parameter.placements[0] != placement:  # it was tied later, or a parametrization made it
        parameter = parameter.redistribute(placements=[placement])
    return parameter.to_local()


def shard_of(module: nn.Module, name: str = "weight") -> Any:
    """`local`, for a parameter that the layer would misread if it were whole."""
    parameter = getattr(module, name)
    if parameter is None:
        return None
    if not isinstance(parameter, DTensor):
        raise ValueError(
            f"this sharded {type(module).__name__} was given a whole {name}. Give it a DTensor, "
            "or assign an nn.Parameter and call the whole model"
        )
    return local(parameter, layouts_of(module)[name][1])


def call_with(values: Sequence[tuple[nn.Module, str, Tensor]], call: Callable[[], Any]) -> Any:
    """Calls while each (module, name) has another tensor as its parameter."""
    if torch.compiler.is_compiling():
        # Inside a checkpoint the compiler forbids side effects, not seeing that these are undone.
        return torch_compat.trust_side_effects()(_call_with, values, call)
    return _call_with(values, call)


def _call_with(values: Sequence[tuple[nn.Module, str, Tensor]], call: Callable[[], Any]) -> Any:
    before = [torch_compat.parameters(module)[name] for module, name, _ in values]
    try:
        for module, name, value in values:
            torch_compat.parameters(module)[name] = value
        return call()
    finally:
        for (module, name, _), parameter in zip(values, before, strict=True):
            torch_compat.parameters(module)[name] = parameter


def initialize_whole(module: nn.Module, initialize: Callable[[], Any]) -> None:
    """Runs an initializer on one module's whole parameters, and keeps this rank's part.

    Run on the shards, one seed would give every CPU rank the same numbers.
    """
    shards = {n: p for n, p in module.named_parameters(recurse=False) if isinstance(p, DTensor)}
    if any(shard.is_meta for shard in shards.values()):
        shards = {}
    with torch.no_grad():
        wholes = {name: nn.Parameter(shard.full_tensor()) for name, shard in shards.items()}
        for name, whole in wholes.items():  # transformers marks what it has loaded
            vars(whole).update({k: v for k, v in vars(shards[name]).items() if "initialized" in k})
        call_with([(module, name, whole) for name, whole in wholes.items()], initialize)
        for name, shard in shards.items():
            layout = shard.device_mesh, shard.placements
            shard.copy_(distribute_tensor(wholes[name].data, *layout, src_data_rank=None))


def reset_as_a_whole(module: nn.Module) -> None:
    def reset_parameters(inner: Method, self: nn.Module) -> None:
        initialize_whole(self, lambda: inner(self))

    if hasattr(module, "reset_parameters"):
        wrap_method(module, "reset_parameters", reset_parameters)
