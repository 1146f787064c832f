"""Whether a MoELayer does just what ours would do in its place."""

from typing import Any

import torch.distributed as dist
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import experts, token_dispatcher
from megatron.core.transformer.moe.moe_layer import MoELayer
from torch import nn

from tp_layers.kernels import settings, torch_compat
from tp_layers.models.megatron.patch import families
from tp_layers.models.megatron.patch.hooks import has_hooks
from tp_layers.models.megatron.patch.stock_code import StockCode

STEPS = (
    "shared_experts_compute",
    "preprocess",
    "dispatch",
    "routed_experts_compute",
    "combine",
    "postprocess",
)
HAS_STEPS = all(hasattr(MoELayer, step) for step in STEPS)
TURNED_OFF = "TP_LAYERS_EXPERTS is 0"
ON_ONE_RANK = "its experts are all on one rank"

_DISPATCHERS = (
    token_dispatcher.MoEAllGatherTokenDispatcher,
    token_dispatcher.MoEAlltoAllTokenDispatcher,
)
_EXPERTS = [
    getattr(experts, name)
    for name in ("SequentialMLP", "TEGroupedMLP", "GroupedMLP")
    if hasattr(experts, name)
]
_DISPATCHING = (
    *("dispatch_preprocess", "token_dispatch", "dispatch_postprocess"),
    *("combine_preprocess", "token_combine", "combine_postprocess"),
)
_STOCK_CODE = StockCode(
    {
        MoELayer: ("forward", *STEPS),
        **dict.fromkeys(_DISPATCHERS, _DISPATCHING),
        **dict.fromkeys((MLP, *_EXPERTS), ("forward",)),
    }
)
# These call the steps one by one, or change what lies between the router and the sum.
_OPTIONS = (
    *("fp8", "fp4", "use_kitchen", "batch_invariant_mode", "moe_training_matches_inference"),
    *("enable_cuda_graph", "external_cuda_graph", "overlap_moe_expert_parallel_comm"),
    *("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad"),
    *("cpu_offloading", "fine_grained_activation_offloading", "moe_paged_stash"),
    *("moe_shared_expert_overlap", "moe_latent_size", "moe_megakernel_backend"),
    *("moe_use_grouped_tensor", "moe_single_grouped_weight", "moe_single_grouped_bias"),
    *("use_transformer_engine_op_fuser", "moe_virtual_expert_load_balance"),
    "moe_expert_rank_capacity_factor",
)


def fallback_reason(layer: Any) -> str | None:
    """Why stock's steps must run. It rests on what all ranks have alike."""
    if not HAS_STEPS:
        return "taking over its experts needs megatron-core 0.16"
    if not settings.takes_experts():
        return TURNED_OFF
    return _why_not_options(layer) or _why_not_code(layer) or _why_not_groups(layer)


def veto_reason(layer: Any) -> str | None:
    """As `fallback_reason`, for what one rank alone may have."""
    for module in parts_of(layer.experts):
        forward = vars(module).get("forward")
        if has_hooks(module) or not (forward is None or families.is_fused(forward)):
            return f"its experts' {type(module).__name__} has a hook, or a forward of its own"
    return None


def parts_of(module: nn.Module) -> list[Any]:
    """As `modules()`, which for 64 experts would take a millisecond."""
    parts: list[Any] = [module]
    for part in parts:
        parts += [child for child in torch_compat.children(part).values() if child is not None]
    return parts


def _why_not_options(layer: Any) -> str | None:
    config = vars(layer.config)
    for name in _OPTIONS:
        if config.get(name):
            return f"{name} is on"
    if config.get("cuda_graph_impl", "none") != "none":
        return "it runs in a CUDA graph"
    if config.get("transformer_impl") == "inference_optimized":
        return "it is optimized for inference"
    return None


def _why_not_code(layer: Any) -> str | None:
    for name in ("forward", *STEPS):
        own = vars(layer).get(name)
        is_foreign = own is not None and not hasattr(own, "stock_step")
        if is_foreign or getattr(type(layer), name) is not getattr(MoELayer, name):
            return f"this {type(layer).__name__} has a {name} of its own"
    if type(layer.token_dispatcher) not in _DISPATCHERS:
        return f"its dispatcher is a {type(layer.token_dispatcher).__name__}"
    if type(layer.experts) not in _EXPERTS:
        return f"its experts are a {type(layer.experts).__name__}"
    if replaced := _STOCK_CODE.replaced():
        return f"{replaced} has been replaced"
    mlps = getattr(layer.experts, "local_experts", None)
    if mlps is not None and any(type(mlp) is not MLP for mlp in mlps):
        return "one of its experts is no plain MLP"
    if type(layer.experts).__name__ == "GroupedMLP":
        holders = [layer.experts]
    else:
        holders = [
            each for mlp in mlps or [layer.experts] for each in (mlp.linear_fc1, mlp.linear_fc2)
        ]
        if reason := next(filter(None, map(_why_not_linear, holders)), None):
            return reason
    return _why_not_parameters(parts_of(layer.experts), set(holders))


def _why_not_parameters(parts: list[nn.Module], holders: set[nn.Module]) -> str | None:
    for part in parts:
        for parameter in torch_compat.parameters(part).values():
            if parameter is not None and part not in holders:
                return f"its experts' {type(part).__name__} has parameters"
            if parameter is not None and type(parameter) is not nn.Parameter:
                return "its weights are quantized or sharded further"
    return None


def _why_not_linear(linear: Any) -> str | None:
    reason = families.why_not_in_expert(linear)
    return reason and f"for its {type(linear).__name__}, {reason}"


def _why_not_groups(layer: Any) -> str | None:
    dispatcher = layer.token_dispatcher
    if dispatcher.ep_size * dispatcher.tp_size == 1:
        return ON_ONE_RANK
    ranks = dist.get_process_group_ranks(dispatcher.tp_ep_group)
    first = dispatcher.ep_group.rank() * dispatcher.tp_size
    if ranks[first : first + dispatcher.tp_size] != dist.get_process_group_ranks(
        dispatcher.tp_group
    ):
        return "the ranks that split an expert are not neighbours"
    return None
