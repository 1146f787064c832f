"""What every optimizer needs before it steps on our parameters."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tp_layers.dtensor import loading, meshes
from tp_layers.dtensor.successors import Replaced, current, sharded_like
from tp_layers.kernels import torch_compat

_checked: "weakref.WeakKeyDictionary[Optimizer, int]" = weakref.WeakKeyDictionary()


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
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if _swap_in_successors(optimizer) or _checked.get(optimizer) != id(optimizer.state):
        loading.check_optimizer(optimizer)
        for parameter, state in optimizer.state.items():
            if meshes.is_ours(parameter) and isinstance(state, dict):
                state.update(sharded_state(state, parameter))
        _checked[optimizer] = id(optimizer.state)  # loading makes a new one
    if _is_factored(optimizer):
        torch_compat.set_implicit_replication(True)


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _is_factored(optimizer):
        torch_compat.set_implicit_replication(False)


def _is_factored(optimizer: Optimizer) -> bool:
    """Adafactor keeps means over whole rows and columns, in plain tensors beside our DTensors."""
    if not any("Adafactor" in kind.__name__ for kind in type(optimizer).__mro__):
        return False
    return any(meshes.is_ours(p) for group in optimizer.param_groups for p in group["params"])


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
