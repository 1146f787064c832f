"""Replacements for the steps of MoELayer's forward.

Stock's forward still runs, and with it the router, its losses and recomputation. Our `preprocess`
only counts the tokens. What it returns passes through the next three steps, and `postprocess` does
all their work. The shared experts wait until then too, to run while tokens travel.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer as MoELayer
from torch import Tensor

from tp_layers.kernels.errors import warn_once
from tp_layers.kernels.moe.routing import Placement, Routing, count_tokens
from tp_layers.models.megatron.patch import first_run, moe_recognition
from tp_layers.models.megatron.patch.linears import Options
from tp_layers.models.megatron.patch.moe_experts import experts_of
from tp_layers.moe.layer import routed_experts

Step = Callable[..., Any]  # takes the layer first


@dataclass
class _Routed:
    hidden: Tensor
    probs: Tensor
    routing: Routing


def replacements(cls: Any, options: Options) -> dict[str, Step]:
    if not moe_recognition.HAS_STEPS:
        return {}
    ours: dict[str, Step] = {
        "shared_experts_compute": _put_off_shared_experts,
        "preprocess": functools.partial(_preprocess, options),
        "dispatch": functools.partial(_pass_on, True),
        "routed_experts_compute": functools.partial(_pass_on, True),
        "combine": functools.partial(_pass_on, False),
        "postprocess": functools.partial(_postprocess, options),
    }
    return {name: _replacement(getattr(cls, name), step) for name, step in ours.items()}


def _replacement(former: Step, ours: Step) -> Step:
    stock = getattr(former, "stock_step", former)

    @functools.wraps(stock)
    def step(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return ours(functools.partial(stock, layer), layer, *args, **kwargs)

    vars(step)["stock_step"] = stock
    return step


def _put_off_shared_experts(stock: Step, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if not layer.use_shared_expert or _fallback_reason(layer):
        return stock(*args, **kwargs)
    return functools.partial(stock, *args, **kwargs)


def _preprocess(
    options: Options,
    stock: Step,
    layer: Any,
    hidden: Tensor,
    probs: Tensor,
    chosen: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    routing = _count(options, layer, chosen)
    if routing is None:
        return stock(hidden, probs, chosen, *args, **kwargs)
    return _Routed(hidden, probs, routing), None


_fallback_reason = torch.compiler.disable(moe_recognition.fallback_reason)


@torch.compiler.disable
def _count(options: Options, layer: Any, chosen: Tensor) -> Routing | None:
    first_run.find_model(layer)
    reason = moe_recognition.fallback_reason(layer)
    if reason is None:
        dispatcher = layer.token_dispatcher
        placement = Placement(layer.config.num_moe_experts, dispatcher.ep_size, dispatcher.tp_size)
        veto = moe_recognition.veto_reason(layer)
        group = options.on(dispatcher.tp_ep_group)
        routing = count_tokens(group, placement, chosen.bool(), veto is not None)
        if not routing.vetoes:
            return routing
        reason = veto or "another rank's experts have a hook"
    if reason not in (moe_recognition.ON_ONE_RANK, moe_recognition.TURNED_OFF):
        warn_once(f"a {type(layer).__name__} runs stock's dispatcher: {reason}")
    first_run.record(layer, reason)
    return None


def _pass_on(
    in_a_pair: bool, stock: Step, layer: Any, first: Any, *args: Any, **kwargs: Any
) -> Any:
    if not isinstance(first, _Routed):
        return stock(first, *args, **kwargs)
    return (first, None) if in_a_pair else first


def _postprocess(options: Options, stock: Step, layer: Any, output: Any, shared: Any) -> Tensor:
    results = []

    def run_shared_experts() -> None:
        results.append(shared() if callable(shared) else shared)

    if not isinstance(output, _Routed):
        run_shared_experts()
        return stock(output, results[0])
    total = _run_experts(options, layer, output, run_shared_experts)
    return total if results[0] is None else total + results[0]


@torch.compiler.disable
def _run_experts(options: Options, layer: Any, routed: _Routed, meanwhile: Step) -> Tensor:
    tokens = routed.hidden.flatten(0, -2)
    experts = experts_of(layer.experts)
    neighbours = options.on(layer.attn_tp_group)
    total = routed_experts(tokens, routed.probs, routed.routing, experts, meanwhile, neighbours)
    first_run.record_experts(layer)
    return total.view(routed.hidden.shape)
