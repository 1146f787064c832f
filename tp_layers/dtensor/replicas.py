"""Modules that have no style. Their own code runs, on plain tensors in place of their DTensors.

A parameter that every rank holds whole is a DTensor too, since torch's foreach and fused ops take
no mixed lists.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from tp_layers.collectives import replicated
from tp_layers.dtensor import audit, moves
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.parameters import call_with, distribute, local
from tp_layers.dtensor.shares import Cut
from tp_layers.dtensor.wrapping import Method, wrap
from tp_layers.groups import group_of
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group

_BOUND = "_tp_is_bound"


def _never() -> bool:
    return False


def replicate(
    module: nn.Module,
    mesh: DeviceMesh,
    sees_shards: Callable[[], bool] = _never,
    cuts: Mapping[str, Cut] | None = None,
    has_own_heads: Callable[[], bool] = _never,
) -> None:
    """While it `sees_shards`, of tokens or of heads, its gradients are summed over the ranks.
    The parameters in `cuts` follow the heads, while the rank `has_own_heads`."""
    group = group_of(mesh)
    cuts = dict(cuts or {})
    dims = {name: cut.dim for name, cut in cuts.items() if cut.dim is not None}
    deals = {}
    for name, parameter in list(torch_compat.parameters(module).items()):
        if name in dims:
            deals[name] = moves.BlockAllToAll.of(
                cuts[name].shares, parameter.shape[dims[name]], group
            )
        distribute(module, name, mesh, Shard(dims[name]) if name in dims else Replicate())

    @audit.unwatched
    def unwrapped(name: str, parameter: Tensor) -> Tensor:
        if hasattr(parameter, _BOUND):
            return parameter
        if name in dims:
            dim = dims[name]
            shard = local(parameter, Shard(dim))
            if has_own_heads():
                return audit.mark(moves.dealt(shard, dim, deals[name]), Kind.PROVEN)
            whole = moves.gather_features(shard.movedim(dim, -1), group, parameter.shape[dim])
            return whole.movedim(-1, dim)
        if not (has_own_heads() if name in cuts else sees_shards()):
            return local(parameter, Replicate())
        return audit.mark(replicated(local(parameter, Replicate()), group), Kind.SUMMED)

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values = [
            (self, name, unwrapped(name, parameter))
            for name, parameter in torch_compat.parameters(self).items()
            if parameter is not None
        ]
        return call_with(values, lambda: inner(self, *args, **kwargs))

    vars(module)["_tp_unwrapped"] = unwrapped
    if not isinstance(module, nn.ParameterList | nn.ParameterDict):
        wrap(module, forward)


def is_replica(module: nn.Module) -> bool:
    return "_tp_unwrapped" in vars(module)


def bind_children(parent: nn.Module, names: list[str]) -> None:
    """For a module that reads these replicas' parameters without calling them."""
    paths = [name.split(".") for name in names]

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values = []
        for path in paths:
            child: Any = self
            for short in path:
                child = getattr(child, short, None)
            if getattr(child, "_tp_unwrapped", None) is None:  # it has been replaced
                continue
            for name, parameter in torch_compat.parameters(child).items():
                # One that FSDP has not gathered yet is left to the child's own call.
                if isinstance(parameter, DTensor) and parameter.device_mesh.ndim == 1:
                    value = child._tp_unwrapped(name, parameter)
                    setattr(value, _BOUND, True)
                    values.append((child, name, value))
        return call_with(values, lambda: inner(self, *args, **kwargs))

    wrap(parent, forward)


def bound(module: nn.Module, group: Group, sees_shards: bool) -> Callable[[Tensor], Tensor]:
    """The module, to be called on several chunks. Its gradients are summed once for all."""
    values = []
    for name, parameter in module.named_parameters(recurse=False):
        value = local(parameter, Replicate())
        if not hasattr(value, _BOUND) or value is not parameter:
            value = replicated(value, group) if sees_shards else value.view_as(value)
        setattr(value, _BOUND, True)
        values.append((module, name, value))
    return lambda x: call_with(values, lambda: module(x))
