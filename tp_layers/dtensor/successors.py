"""Parameters that were replaced by DTensors, and whatever still holds them.

A tensor cannot become a DTensor in place. So the old object stays behind as a stand-in, which
hands every operation on to its successor. A list of parameters from before `parallelize` then
still clips the right gradients, and an optimizer swaps in the successors at its next step.
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from tp_layers.kernels import torch_compat


def sharded_like(parameter: DTensor, whole: Tensor) -> Tensor:
    """This rank's part of its own `whole`."""
    layout = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole.detach(), *layout, src_data_rank=None).clone()


class Replaced(nn.Parameter):
    _home: tuple[nn.Module, str]  # where its successor is, even once FSDP has replaced that too

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = torch_compat.tree_map_only(Replaced, current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return current(self).__deepcopy__(memo)


def current(value: Any) -> Any:
    """The successor of a replaced parameter. Anything else is returned as it is."""
    if not isinstance(value, Replaced):
        return value
    module, name = value._home
    return torch_compat.parameters(module)[name]


def hand_over(old: nn.Parameter, module: nn.Module, name: str) -> None:
    """The module's DTensor takes over the gradient, hooks and attributes of `old`."""
    new: Any = torch_compat.parameters(module)[name]
    if old.grad is not None:
        new.grad = sharded_like(new, old.grad)
    for hook in torch_compat.gradient_hooks(old):
        new.register_hook(hook)
    for hook in torch_compat.post_accumulate_grad_hooks(old):
        new.register_post_accumulate_grad_hook(hook)
    vars(new).update(vars(old))
    old.grad = None
    old.data = old.new_empty(0)  # frees the whole
    old.__class__ = Replaced
    vars(old)["_home"] = module, name
