"""transformers' mixtures of experts: each rank holds a run of the experts.

Most of its models have one module for all experts, called as
`experts(hidden [T, H], index [T, K], weights [T, K])`. Its flags say how the weights lie.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Shard

from tp_layers.collectives import gather_tokens, replicated, split_tokens, summed
from tp_layers.dtensor import audit
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.layer import Layer, layer_of
from tp_layers.dtensor.parameters import call_with, distribute, shard_of
from tp_layers.dtensor.sequence import Region
from tp_layers.dtensor.wrapping import Method, original_class, replace_forward, wrap
from tp_layers.kernels.moe.routing import Placement, count_tokens
from tp_layers.kernels.runtime.group import ALONE
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.layer import routed_experts

_FLAGS = ("has_gate", "has_bias", "is_transposed")
# The blocks that treat each token alone, by their class, with their router's. The audit cannot
# follow a router, so any other block gets all tokens.
_TOKEN_WISE = {
    "MixtralSparseMoeBlock": "MixtralTopKRouter",
    "Qwen2MoeSparseMoeBlock": "Qwen2MoeTopKRouter",
    "Qwen3MoeSparseMoeBlock": "Qwen3MoeTopKRouter",
    "OlmoeSparseMoeBlock": "OlmoeTopKRouter",
    "Glm4MoeMoE": "Glm4MoeTopkRouter",
}


def is_experts(module: nn.Module) -> bool:
    return _is_unrouted(module) or all(flag in vars(module) for flag in _FLAGS)


def _is_unrouted(module: nn.Module) -> bool:
    """Llama 4 gives every expert all tokens, as [experts × tokens, hidden]."""
    return type(module).__name__ == "Llama4TextExperts"


def why_not_experts(module: Any, ranks: int) -> str | None:
    if not is_experts(module):
        return f"it is a {type(module).__name__}, without transformers' experts interface"
    if "forward" in vars(module) or not _is_transformers(type(module).forward):
        return "it has a forward of its own, or is sharded already"
    if _is_unrouted(module):
        count = len(module.down_proj)
        return f"its {count} experts do not divide over {ranks} ranks" if count % ranks else None
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    names = {name + suffix for name in _projections(module) for suffix in _suffixes(module)}
    if unknown := {name for name, _ in module.named_parameters()} ^ names:
        return f"its parameters are not the usual ones, such as {min(unknown)}"
    if not all(p.is_floating_point() and p.itemsize > 1 for p in module.parameters()):
        return "it is quantized"
    return None


def is_token_wise(block: nn.Module) -> bool:
    router = getattr(block, "gate", None)
    if router is None or _TOKEN_WISE.get(type(block).__name__) != type(router).__name__:
        return False
    return all(_is_transformers(original_class(each).forward) for each in (block, router))


def shard_experts(module: nn.Module, layer: Layer, source: int | None) -> None:
    for name, _ in list(module.named_parameters()):
        distribute(module, name, layer.mesh, Shard(0), source)
    replace_forward(module, _unrouted_forward if _is_unrouted(module) else _experts_forward)


def take_shards(block: Any, region: Region) -> None:
    """For a token-wise block, whose router then sees this rank's tokens alone."""

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if region.leading is None:
            return inner(self, *args, **kwargs)
        output = audit.unwatched(inner)(self, *args, **kwargs)
        return audit.mark(output, Kind.TOKENS)

    def route(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = inner(self, *args, **kwargs)
        call: Any = region.calls.current
        if region.leading is None or not call.whole_router_logits:
            return output
        tokens = torch.Size(region.leading).numel()
        return gather_tokens(output[0], region.group, tokens), *output[1:]  # for the balance loss

    wrap(block, forward)
    wrap(block.gate, route)


@torch.compiler.disable(reason="the experts' shapes depend on the routing")
@audit.unwatched
def _experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    layer = layer_of(module)
    group = layer.group
    count = len(module.down_proj)
    probs, chosen = _dense(top_k_index, top_k_weights, count)
    placement = Placement(count, group.size)
    experts = _own_experts(module)
    if layer.leading is not None:
        routing = count_tokens(group, placement, chosen)
        return routed_experts(hidden_states, probs, routing, experts).to(hidden_states.dtype)

    # Every rank has all tokens, so none has to travel, and only the results are summed.
    own = placement.experts_of(group.rank)
    x = replicated(hidden_states, group)
    probs = replicated(probs, group)[:, own.start : own.stop]
    routing = count_tokens(ALONE, Placement(len(own), 1), chosen[:, own.start : own.stop])
    terms = routed_experts(x, probs, routing, experts)
    return summed(terms, group, scatter=False).to(hidden_states.dtype)


@audit.unwatched
def _unrouted_forward(module: Any, hidden_states: Tensor) -> Tensor:
    """Its own code runs on this rank's experts, and on their rows."""
    group = layer_of(module).group
    rows = split_tokens(hidden_states, group)
    shards = [(module, name, shard_of(module, name)) for name in ("gate_up_proj", "down_proj")]
    output = call_with(shards, lambda: original_class(module).forward(module, rows))
    return gather_tokens(output, group, len(hidden_states))


def _dense(index: Tensor, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[tokens, k] -> the weights, and which are chosen, as [tokens, count].

    The index `count` stands for no expert.
    """
    probs = weights.new_zeros(len(index), count + 1).scatter_add(1, index.long(), weights)
    chosen = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, index.long(), True)
    return probs[:, :count], chosen[:, :count]


def _own_experts(module: Any) -> Experts:
    def projection(name: str) -> Projection:
        bias = shard_of(module, f"{name}_bias") if module.has_bias else None
        as_stack = (lambda stack: stack.mT) if module.is_transposed else (lambda stack: stack)
        return Projection((shard_of(module, name),), bias, as_stack=as_stack)

    # transformers weighs an expert's output, which is linear in this.
    def activation(hidden: Tensor, probs: Tensor) -> Tensor:
        return (module._apply_gate if module.has_gate else module.act_fn)(hidden) * probs[:, None]

    up, down = map(projection, _projections(module))
    return Experts(up, activation, down)


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _suffixes(module: Any) -> tuple[str, ...]:
    return ("", "_bias") if module.has_bias else ("",)


def _is_transformers(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.")
