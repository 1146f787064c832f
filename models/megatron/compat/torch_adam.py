"""Lets Megatron's distributed optimizer resume when it runs on torch's Adam.

Megatron falls back to it without apex and Transformer Engine. Their Adam counts steps once for a
group of parameters, and torch's has a `step` tensor for each parameter, made at its first update.
Megatron's checkpoint code allows for that only in part.
"""

from typing import Any

import torch
from megatron.core.optimizer import distrib_optimizer

from tp_layers.models.replacements import Replacements


def repair(replaced: Replacements) -> None:
    if not getattr(distrib_optimizer, "HAVE_APEX_OR_TE", True):
        _count_steps_apart(replaced, distrib_optimizer.DistributedOptimizer)
        _start_at_step_0(replaced, distrib_optimizer.DistributedOptimizer)
        _shard_all_but_the_step(replaced, distrib_optimizer.DistributedOptimizer)


def _count_steps_apart(replaced: Replacements, cls: Any) -> None:
    """Loading gives all parameters one `step` tensor, which each of them would then advance."""
    stock = cls.load_state_dict

    def load_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        if isinstance(self.optimizer, torch.optim.Adam):
            for state in self.optimizer.state.values():
                if torch.is_tensor(state.get("step")):
                    state["step"] = state["step"].clone()

    replaced.set(cls, "load_state_dict", load_state_dict)


def _start_at_step_0(replaced: Replacements, cls: Any) -> None:
    """Before loading, Megatron asks the new optimizer for its state and asserts that it has one."""
    stock = cls.state_dict

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        adam = self.optimizer
        if isinstance(adam, torch.optim.Adam) and not adam.state:
            for parameter in (p for group in adam.param_groups for p in group["params"]):
                moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                adam.state[parameter] = {"step": torch.tensor(0.0), **moments}
        return stock(self, *args, **kwargs)

    replaced.set(cls, "state_dict", state_dict)


def _shard_all_but_the_step(replaced: Replacements, cls: Any) -> None:
    """The step is saved with the groups, and is no tensor to cut up like the moments."""
    get_states = getattr(cls, "_get_main_param_and_optimizer_states", None)
    set_states = getattr(cls, "_set_main_param_and_optimizer_states", None)
    if get_states is None or set_states is None:
        return

    def without_step(self: Any, parameter: Any) -> dict[str, Any]:
        return {name: x for name, x in get_states(self, parameter).items() if name != "step"}

    def keeping_step(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        step = get_states(self, parameter).get("step")
        set_states(self, parameter, tensors if step is None else {**tensors, "step": step})

    replaced.set(cls, "_get_main_param_and_optimizer_states", without_step)
    replaced.set(cls, "_set_main_param_and_optimizer_states", keeping_step)
