"""Lets Megatron's distributed optimizer resume when it runs on torch's Adam.

Megatron falls back to it without apex and Transformer Engine. Their Adam counts steps once for a
group of parameters, and torch's has a `step` tensor for each parameter, made at its first update.
Megatron's checkpoint code allows for that only in part.
"""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.optimizer import distrib_optimizer

from tp_layers.models.megatron.installed import mindspeed_is_loaded

Method = Callable[..., Any]


def is_used() -> bool:
    return not getattr(distrib_optimizer, "HAVE_APEX_OR_TE", True) and not mindspeed_is_loaded()


def count_steps_apart(stock: Method) -> Method:
    """Loading gives all parameters one `step` tensor, which each of them would then advance."""

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if isinstance(self.optimizer, torch.optim.Adam):
            for state in self.optimizer.state.values():
                if torch.is_tensor(state.get("step")):
                    state["step"] = state["step"].clone()

    return load_state_dict


def start_at_step_0(stock: Method) -> Method:
    """Before loading, Megatron asks the new optimizer for its state and asserts that it has one."""

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam) and not adam.state:
            for parameter in (p for group in adam.param_groups for p in group["params"]):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return stock(self, *args, **kwargs)

    return state_dict


def get_all_but_the_step(stock: Method) -> Method:
    """The step is saved with the groups, and is no tensor to cut up like the moments."""

    def get_states(self: Any, parameter: Any) -> dict[str, Any]:
        return {name: x for name, x in stock(self, parameter).items() if name != "step"}

    return get_states


def keep_the_step(stock: Method) -> Method:
    def set_states(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        group, index = self.model_param_group_index_map[parameter]
        main_parameter = self.optimizer.param_groups[group]["params"][index]
        step = self.optimizer.state[main_parameter].get("step")
        stock(self, parameter, tensors if step is None else {**tensors, "step": step})

    return set_states
