"""Modules that every rank holds whole.

Their parameters are DTensors too, since torch's foreach and fused ops take no mixed lists.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate

from tp_layers.collectives import replicated
from tp_layers.dtensor import audit
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.parameters import call_with, distribute, local
from tp_layers.dtensor.wrapping import Method, wrap
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group

_BOUND = "_tp_is_bound"


def holders(module: nn.Module) -> list[nn.Module]:
    """The module, and the children whose parameters it reads without calling them."""
    if isinstance(module, nn.MultiheadAttention):
        return [module, module.out_proj]
    lists = nn.ParameterList, nn.ParameterDict
    return [module, *(child for child in module.children() if isinstance(child, lists))]


def holds_parameters(module: nn.Module) -> bool:
    return any(list(holder.parameters(recurse=False)) for holder in holders(module))


def replicate(
    module: nn.Module, mesh: DeviceMesh, group: Group, sees_shards: Callable[[], bool]
) -> None:
    """While it `sees_shards`, of tokens or of heads, its gradients are summed over the ranks."""
    for holder in holders(module):
        for name in list(torch_compat.parameters(holder)):
            distribute(holder, name, mesh, Replicate())

    @audit.unwatched
    def unwrapped(parameter: Tensor) -> Tensor:
        if hasattr(parameter, _BOUND):
            return parameter
        if not sees_shards():
            return local(parameter, Replicate())
        return audit.mark(replicated(local(parameter, Replicate()), group), Kind.SUMMED)

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        values = [
            (holder, name, unwrapped(parameter))
            for holder in holders(self)
            for name, parameter in torch_compat.parameters(holder).items()
            if parameter is not None
        ]
        return call_with(values, lambda: inner(self, *args, **kwargs))

    wrap(module, forward)


def bound(module: nn.Module, group: Group, sees_shards: bool) -> Callable[[Tensor], Tensor]:
    """The module, to be called on several chunks. Its gradients are summed once for all."""
    values = []
    for name, parameter in module.named_parameters(recurse=False):
        value = local(parameter, Replicate())
        value = replicated(value, group) if sees_shards else value.view_as(value)
        setattr(value, _BOUND, True)
        values.append((module, name, value))
    return lambda x: call_with(values, lambda: module(x))
