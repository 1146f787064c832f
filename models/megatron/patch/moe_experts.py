"""Megatron's three kinds of experts, as ours. Their own code still applies the activation."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tp_layers.models.megatron.patch.hooks import gather_parameters
from tp_layers.models.megatron.patch.main_grad import sink_of
from tp_layers.models.megatron.patch.moe_recognition import parts_of
from tp_layers.moe.experts import Experts, Projection
from tp_layers.schedule.shadows import shadowed


def experts_of(module: Any) -> Experts:
    for part in parts_of(module):
        gather_parameters(part)
        if vars(part).get("is_first_microbatch"):  # TE's own forward would overwrite main_grad
            part.is_first_microbatch = False
    if hasattr(module, "local_experts"):
        experts = _sequential(module.local_experts)
    else:
        experts = _stacked(module) if hasattr(module, "weight1") else _grouped_by_te(module)
    return experts._replace(weighs_input=module.config.moe_apply_probs_on_input)


def _sequential(mlps: Sequence[Any]) -> Experts:
    def projection(name: str) -> Projection:
        linears = [getattr(mlp, name) for mlp in mlps]
        return _separate(linears[0], [(linear.weight, linear.bias) for linear in linears])

    def activation(hidden: Tensor, probs: Tensor) -> Tensor:
        return _between_linears(mlps[0], hidden, probs)

    return Experts(projection("linear_fc1"), activation, projection("linear_fc2"))


def _grouped_by_te(mlp: Any) -> Experts:
    def projection(linear: Any) -> Projection:
        names = [(f"weight{index}", f"bias{index}") for index in range(linear.num_gemms)]
        return _separate(linear, [(getattr(linear, w), getattr(linear, b)) for w, b in names])

    def activation(hidden: Tensor, probs: Tensor) -> Tensor:
        with shadowed(mlp, activation_recompute=False):
            return _between_linears(mlp, hidden, torch.tensor([len(hidden)], device="cpu"), probs)

    return Experts(projection(mlp.linear_fc1), activation, projection(mlp.linear_fc2))


def _stacked(mlp: Any) -> Experts:
    """Whatever their shapes say, these two hold the experts' [in, out] one after the other."""

    def projection(weight: Tensor, *shape: int) -> Projection:
        as_stack = functools.partial(_viewed, (mlp.num_local_experts, *shape))
        return Projection((weight,), as_stack=as_stack)

    def activation(hidden: Tensor, probs: Tensor) -> Tensor:
        return mlp.activation_func_with_probs(hidden, probs[:, None])

    width = mlp.config.hidden_size
    return Experts(
        projection(mlp.weight1, width, -1), activation, projection(mlp.weight2, -1, width)
    )


def _viewed(shape: tuple[int, ...], tensor: Tensor) -> Tensor:
    return tensor.view(shape).mT


def _separate(linear: Any, parameters: list[tuple[Tensor, Any]]) -> Projection:
    weights, biases = zip(*parameters, strict=True)
    has_bias = biases[0] is not None and biases[0].numel() > 0  # TE keeps an empty one
    sinks = [sink for weight in weights if (sink := sink_of(linear, weight)) is not None]
    return Projection(weights, torch.stack(biases) if has_bias else None, sinks)


def _between_linears(mlp: Any, *arguments: Tensor) -> Tensor:
    with contextlib.ExitStack() as stack:
        for linear in (mlp.linear_fc1, mlp.linear_fc2):
            stack.enter_context(shadowed(linear, forward=lambda x, *_, **__: (x, None)))
        return mlp.forward(*arguments)[0]
