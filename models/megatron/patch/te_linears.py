"""Fused forward passes for Megatron's wrappers of Transformer Engine's (TE's) linear layers.

TE keeps the layers that it can do more for, such as those in FP8, and those that do not
communicate. Norm-plus-column is TE's own norm followed by our Column. Like TE, it saves the
norm's input and statistics and this rank's shard of its output.
"""

import weakref
from collections.abc import Callable
from typing import Any

import transformer_engine.pytorch as te
from megatron.core.extensions import transformer_engine as wrappers
from torch import Tensor, nn
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager
from transformer_engine.pytorch.module import base, grouped_linear, layernorm_linear, linear

from tp_layers import functional
from tp_layers.autograd import Plan
from tp_layers.collectives import gather_sequence
from tp_layers.models.megatron.patch.linears import (
    DISPATCHER_COMMUNICATES,
    NOT_PARALLEL,
    Operands,
    Options,
)
from tp_layers.models.megatron.patch.main_grad import sink_of
from tp_layers.models.megatron.patch.stock_code import StockCode, methods_of

_QUANTIZED = "it runs in FP8 or FP4"
# TE's own overlap. Each is true only on a layer that uses it; the first two are from TE 1.
_USERBUFFERS = (
    *("ub_overlap_ag", "ub_overlap_rs", "ub_bulk_dgrad", "ub_bulk_wgrad"),
    *("ub_overlap_ag_fprop", "ub_overlap_rs_fprop", "ub_overlap_ag_dgrad", "ub_overlap_rs_dgrad"),
)
# For each norm-plus-column layer, a TE norm that shares its parameters. It is kept here because
# as a submodule it would change the state dict.
_norms = weakref.WeakKeyDictionary[nn.Module, nn.Module]()


def _column_forward(layer: Any, options: Options, x: Tensor) -> Any:
    return _linear(functional.column, layer, options, x)


def _row_forward(layer: Any, options: Options, x: Tensor) -> Any:
    return _linear(functional.row, layer, options, x)


def _norm_column_forward(layer: Any, options: Options, x: Tensor) -> Any:
    normed = _norm_of(layer)(x)
    output, bias = _linear(functional.column, layer, options, normed)
    if not layer.return_layernorm_output:
        return output, bias
    if getattr(layer, "return_layernorm_output_gathered", False):
        normed = normed.detach()  # TE too sends no gradient back through the gathered output
        if layer.sequence_parallel:
            normed = gather_sequence(normed, group=layer.tp_group)
    # As the wrapper hands on TE's tuple.
    return ((output, normed), None) if bias is None else (output, bias, normed)


def _linear(
    matmul: Callable[..., Tensor], layer: Any, options: Options, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    output = matmul(
        x, layer.weight, layer.bias if layer.apply_bias else None, _plan(layer, options)
    )
    return output, layer.bias.to(output.dtype) if layer.te_return_bias else None


def operands(layer: Any, options: Options, like: Tensor, weight: None = None) -> Operands:
    """For a stretch, which runs the layer in chunks."""
    has_norm = isinstance(layer, wrappers.TELayerNormColumnParallelLinear)
    bias = layer.bias if layer.apply_bias else None
    is_column = layer.parallel_mode == "column"
    plan = _plan(layer, options)
    linear = functional.checked_linear(like, [layer.weight], [bias], plan, is_column)
    returned = layer.bias.to(linear.weights[0].dtype) if layer.te_return_bias else None
    return Operands(_norm_of(layer) if has_norm else None, linear, returned)


def why_not_in_stretch(layer: Any) -> str | None:
    return "it returns its norm's output" if vars(layer).get("return_layernorm_output") else None


def _plan(layer: Any, options: Options) -> Plan:
    # While this is true, TE's forward would overwrite main_grad instead of adding to it.
    vars(layer)["is_first_microbatch"] = False
    weight = layer.weight
    sink = sink_of(layer, weight)
    group = options.on(layer.tp_group)
    features = weight.shape[layer.parallel_mode == "row"] * layer.tp_size  # the sharded size, whole
    return Plan(group, layer.sequence_parallel, options.keep_gathered, sink, features)


def _norm_of(layer: Any) -> Any:
    """TE's kernel gives the same bits as the unpatched layer, with 1 + gamma formed in fp32."""
    norm: Any = _norms.get(layer)
    if norm is None:
        kind = te.RMSNorm if layer.normalization == "RMSNorm" else te.LayerNorm
        options = {"zero_centered_gamma": layer.zero_centered_gamma, "device": "meta"}
        norm = _norms[layer] = kind(layer.in_features, eps=layer.eps, **options)
    if norm.weight is not layer.layer_norm_weight:  # at first, and whenever FSDP swaps them
        norm.weight = layer.layer_norm_weight
        if layer.layer_norm_bias is not None:
            norm.bias = layer.layer_norm_bias
    return norm


FORWARDS: dict[Any, Callable[..., Any]] = {
    wrappers.TEColumnParallelLinear: _column_forward,
    wrappers.TERowParallelLinear: _row_forward,
    wrappers.TELayerNormColumnParallelLinear: _norm_column_forward,
}
# What TE's forward calls on the layer.
_METHODS = (
    "_te_forward",
    "prepare_forward",
    "_get_weight_and_bias_tensors",
    "_get_weight_tensors",
    "_get_quantizers",
    "end_forward",
)
METHODS = {cls: methods_of(cls, *_METHODS) for cls in FORWARDS}
_FUNCTIONS = (
    "general_gemm",
    "gather_along_first_dim",
    "reduce_scatter_along_first_dim",
    "allreduce",
)
STOCK_CODE = StockCode(
    {
        **METHODS,
        wrappers.TELinear: ("forward",),
        te.Linear: ("forward",),
        te.LayerNormLinear: ("forward",),
        linear: (
            "_Linear",
            "_linear_eager",
            "_linear_forward_impl",
            "_linear_backward_impl",
            *_FUNCTIONS,
        ),
        layernorm_linear: (
            "_LayerNormLinear",
            "_layernorm_linear_forward_impl",
            "_layernorm_linear_backward_impl",
            "apply_normalization",
            *_FUNCTIONS,
        ),
    }
)
GROUPED = [
    cls
    for name in ("TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear")
    if (cls := getattr(wrappers, name, None)) is not None
]
_GROUPED_CODE = StockCode(
    {
        **dict.fromkeys((*GROUPED, te.GroupedLinear), ("forward",)),
        grouped_linear: ("_GroupedLinear", "general_grouped_gemm"),
    }
)
_DEBUG_STATE = getattr(base, "TEDebugState", None)  # older releases have no debug mode


def why_not_in_expert(layer: Any) -> str | None:
    if _is_quantized(layer):
        return _QUANTIZED
    if _DEBUG_STATE is not None and _DEBUG_STATE.debug_enabled:
        return "Transformer Engine's debug mode is on"
    return None


def why_not_grouped(layer: Any) -> str | None:
    if name := _GROUPED_CODE.replaced():
        return f"{name} has been replaced"
    return why_not_in_expert(layer)


def fallback_reason(layer: Any) -> str | None:
    """Why this call must go to TE's forward, or None if ours can take its place."""
    if reason := why_not_in_expert(layer):
        return reason
    if layer.parallel_mode is None:
        return DISPATCHER_COMMUNICATES
    if layer.tp_size == 1:
        return NOT_PARALLEL
    if layer.tp_group is None:
        return "its tensor-parallel group is not set"
    if any(map(vars(layer).get, _USERBUFFERS)):
        return "tp_comm_overlap overlaps it already"
    for option in ("delay_wgrad_compute", "cpu_offloading", "fine_grained_activation_offloading"):
        if getattr(layer.config, option, False):
            return f"{option} is on"
    if getattr(layer, "symmetric_ar_type", None) and not layer.sequence_parallel:
        return "symmetric_ar_type chooses its all-reduce"
    # Subclasses of Parameter are TE's quantized weights, and those that GTP shards further.
    if type(layer.weight) is not nn.Parameter:
        return "its weight is quantized or sharded further"
    return None


def expected_fallback_reason(layer: Any) -> str | None:
    """Megatron turns FP8 on only during forward."""
    quantized = getattr(layer.config, "fp8", None) or getattr(layer.config, "fp4", None)
    return _QUANTIZED if quantized else None


def no_overlap_reason(layer: Any) -> None:
    """Such layers are left to TE."""


def _is_quantized(layer: Any) -> bool:
    in_context = FP8GlobalStateManager.is_fp8_enabled()
    if hasattr(layer, "will_execute_quantized"):  # from 0.16, a layer may override the context
        in_context = layer.will_execute_quantized(in_context)
    return in_context or FP8GlobalStateManager.is_fp8_calibration()
