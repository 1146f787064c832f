"""What every optimizer needs before it steps on our parameters."""

import functools
import inspect
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tp_layers.dtensor import loading, meshes
from tp_layers.dtensor.successors import Replaced, current, sharded_like
from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed

_checked: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()
_hidden_grads: "weakref.WeakKeyDictionary[Optimizer, list[Any]]" = weakref.WeakKeyDictionary()


@functools.cache
def watch() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def sharded_state(state: dict[str, Any], parameter: Any) -> dict[str, Any]:
    """One parameter's state, with each whole tensor of its shape sharded as it is."""

    def sharded(key: str, value: Any) -> Any:
        is_whole = type(value) is Tensor and key != "step" and value.shape == parameter.shape
        return sharded_like(parameter, value) if is_whole else value

    return {key: sharded(key, value) for key, value in state.items()}


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if _swap_in_successors(optimizer) or _checked.get(optimizer) != id(optimizer.state):
        loading.check_optimizer(optimizer)
        for parameter, state in optimizer.state.items():
            if meshes.is_ours(parameter) and isinstance(state, dict):
                state.update(sharded_state(state, parameter))
        _checked[optimizer] = id(optimizer.state)  # loading makes a new one
    if any("Adafactor" in kind.__name__ for kind in type(optimizer).__mro__):
        return _step_on_wholes(optimizer, args, kwargs)
    return None


def _step_on_wholes(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    """Adafactor takes means over whole rows and columns, so each of our parameters is gathered
    for a step of its own. Returns the arguments for the step that follows, which sees no gradient
    of theirs."""
    groups = optimizer.param_groups
    if not any(meshes.is_ours(p) for group in groups for p in group["params"]):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    with torch.enable_grad():
        loss = None if closure is None else closure()
    hidden = _hidden_grads[optimizer] = []
    for group in groups:
        for parameter in group["params"]:
            if meshes.is_ours(parameter) and parameter.grad is not None:
                _step_on_whole(optimizer, group, parameter)
                hidden.append((parameter, parameter.grad))
    for parameter, _ in hidden:
        parameter.grad = None
    return (optimizer, lambda: loss), {}


@torch.no_grad()
def _step_on_whole(optimizer: Optimizer, group: dict[str, Any], parameter: Any) -> None:
    whole = parameter.full_tensor().clone()
    whole.grad = parameter.grad.full_tensor()
    state = torch_compat.tree_map_only(DTensor, DTensor.full_tensor, optimizer.state[parameter])
    alone = {"param_groups": [group | {"params": [whole]}], "state": {whole: state}}
    with shadowed(optimizer, **alone):
        inspect.unwrap(type(optimizer).step)(optimizer)  # without its hooks
    parameter.copy_(whole)
    optimizer.state[parameter] = sharded_state(state, parameter)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for parameter, grad in _hidden_grads.pop(optimizer, ()):
        parameter.grad = grad


def _swap_in_successors(optimizer: Optimizer) -> bool:
    """For an optimizer that was built before `parallelize`. Returns whether there were any."""
    found = False
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if isinstance(old, Replaced):
                found = True
                group["params"][index] = current(old)
                if old in optimizer.state:
                    optimizer.state[current(old)] = optimizer.state.pop(old)
    return found
