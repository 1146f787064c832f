"""Fused forward passes for Megatron's own ColumnParallelLinear and RowParallelLinear.

Attributes are read at every call, since Megatron changes some after construction.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers, mappings
from torch import Tensor

from tp_layers import functional
from tp_layers.autograd import Plan
from tp_layers.collectives import gather_features, split_features
from tp_layers.kernels.runtime.group import Group, group_of
from tp_layers.models.megatron.patch.main_grad import sink_of
from tp_layers.models.megatron.patch.stock_code import StockCode, methods_of
from tp_layers.schedule.layer import Linear

Output = tuple[Tensor, Tensor | None]  # the bias comes second, if the caller is to add it

DISPATCHER_COMMUNICATES = "Megatron's dispatcher does the experts' communication"
NOT_PARALLEL = "the tensor-parallel size is 1"


class Options(NamedTuple):
    backend: str | None = None
    chunks: int | None = None
    compress: str | None = None
    keep_gathered: bool = False

    def on(self, group: Any) -> Group:
        return group_of(group, self.backend, self.chunks, self.compress)


class Operands(NamedTuple):
    norm: Callable[[Tensor], Tensor] | None  # what the layer first does to its input
    linear: Linear
    returned_bias: Tensor | None  # for the caller to add


def _column_forward(
    layer: Any,
    options: Options,
    input_: Tensor,
    weight: Tensor | None = None,
    runtime_gather_output: bool | None = None,
) -> Output:
    weight = layer.weight if weight is None else weight
    expected = (layer.output_size_per_partition, layer.input_size)
    group = _group(layer, options)
    if weight is None or weight.shape != expected:
        supplied = "none" if weight is None else tuple(weight.shape)
        raise group.refuse(RuntimeError(f"weight must have shape {expected}, got {supplied}"))
    plan = _plan(layer, weight, group if _communicates(layer) else None, options)
    output = functional.column(input_, weight, None if layer.skip_bias_add else layer.bias, plan)
    if layer.gather_output if runtime_gather_output is None else runtime_gather_output:
        output = gather_features(output, group, layer.output_size)
    return output, layer.bias if layer.skip_bias_add else None


def _row_forward(layer: Any, options: Options, input_: Tensor) -> Output:
    group = _group(layer, options)
    if not layer.input_is_parallel:
        input_ = split_features(input_, group)
    # Under sequence parallelism the bias's gradient stays partial: Megatron sums it later.
    bias = None if layer.skip_bias_add else layer.bias
    output = functional.row(input_, layer.weight, bias, _plan(layer, layer.weight, group, options))
    return output, layer.bias if layer.skip_bias_add else None


def operands(layer: Any, options: Options, like: Tensor, weight: Tensor | None = None) -> Operands:
    """For a stretch, which runs the layer in chunks."""
    weight = layer.weight if weight is None else weight
    is_column = isinstance(layer, layers.ColumnParallelLinear)
    plan = _plan(layer, weight, _group(layer, options), options)
    bias = None if layer.skip_bias_add else layer.bias
    linear = functional.checked_linear(like, [weight], [bias], plan, is_column)
    return Operands(None, linear, layer.bias if layer.skip_bias_add else None)


def why_not_in_stretch(layer: Any) -> str | None:
    if getattr(layer, "gather_output", False) or not getattr(layer, "input_is_parallel", True):
        return "it takes or returns all features"
    return no_overlap_reason(layer)


def _communicates(column: Any) -> bool:
    return column.sequence_parallel or column.allreduce_dgrad or not column.disable_grad_reduce


def _group(layer: Any, options: Options) -> Group:
    group = getattr(layer, "tp_group", None)  # not in 0.12
    if group is None and layer.is_expert:
        group = parallel_state.get_expert_tensor_parallel_group()
    return options.on(group)


def _plan(layer: Any, weight: Tensor, group: Group | None, options: Options) -> Plan:
    sink = sink_of(layer, weight)
    if group is None or layer.explicit_expert_comm:
        return Plan(None, False, sink=sink)
    features = layer.input_size if hasattr(layer, "input_is_parallel") else layer.output_size
    return Plan(group, layer.sequence_parallel, options.keep_gathered, sink, features)


FORWARDS: dict[Any, Callable[..., Output]] = {
    layers.ColumnParallelLinear: _column_forward,
    layers.RowParallelLinear: _row_forward,
}
# What stock's forward calls on the layer. 0.12 has neither: it assigns `_forward_impl` each time.
METHODS = {
    cls: methods_of(cls, "_forward_impl", "gather_tensor_parallel_output") for cls in FORWARDS
}
_COLLECTIVES = ("dist_all_gather_func", "dist_reduce_scatter_func")
STOCK_CODE = StockCode(
    {
        **METHODS,
        layers: (
            "linear_with_grad_accumulation_and_async_allreduce",
            "linear_with_frozen_weight",
            "LinearWithGradAccumulationAndAsyncCommunication",
            "LinearWithFrozenWeight",
            "prepare_input_tensors_for_wgrad_compute",
            "copy_to_tensor_model_parallel_region",
            "gather_from_sequence_parallel_region",
            "gather_from_tensor_model_parallel_region",
            "reduce_from_tensor_model_parallel_region",
            "reduce_scatter_to_sequence_parallel_region",
            "scatter_to_tensor_model_parallel_region",
            *_COLLECTIVES,
        ),
        mappings: (
            "_CopyToModelParallelRegion",
            "_GatherFromModelParallelRegion",
            "_GatherFromSequenceParallelRegion",
            "_ReduceFromModelParallelRegion",
            "_ReduceScatterToSequenceParallelRegion",
            "_ScatterToModelParallelRegion",
            "_gather_along_first_dim",
            "_gather_along_last_dim",
            "_reduce",
            "_reduce_scatter_along_first_dim",
            "_split_along_last_dim",
            *_COLLECTIVES,
        ),
    }
)
_KNOWN_OPTIONS = {
    *("self", "input_size", "output_size", "config", "init_method", "bias", "stride", "name"),
    *("gather_output", "input_is_parallel", "skip_bias_add", "disable_grad_reduce", "is_expert"),
    *("keep_master_weight_for_test", "skip_weight_param_allocation", "tp_comm_buffer_name"),
    *("embedding_activation_buffer", "grad_output_buffer", "tp_group", "pg_collection"),
}
# A constructor option that a newer Megatron has added is harmless while it has its default.
_NEWER_OPTIONS = [
    (cls, name, parameter.default)
    for cls in FORWARDS
    for name, parameter in inspect.signature(cls.__init__).parameters.items()
    if name not in _KNOWN_OPTIONS
]


def fallback_reason(layer: Any) -> str | None:
    """Why this layer must run stock's forward, or None if ours can take its place."""
    own = vars(layer)  # `getattr` on a module is slow for a name that is missing
    if own.get("gtp_remat_size", 1) > 1:
        return "gtp_remat_size shards its weight further"
    if own.get("grad_output_buffer") is not None:
        return "defer_embedding_wgrad_compute is on"
    if getattr(layer.config, "cpu_offloading", False):
        return "cpu_offloading is on"
    if own.get("use_inference_optimized_all_gather"):
        return "it uses the inference-optimized all-gather"
    for cls, name, default in _NEWER_OPTIONS:
        if isinstance(layer, cls) and getattr(layer, name, default) is not default:
            return f"its option {name} is not supported"
    return None


why_not_in_expert = fallback_reason


def expected_fallback_reason(layer: Any) -> None:
    """No reason above shows only while the layer runs."""


def no_overlap_reason(layer: Any) -> str | None:
    """Why this layer, though it runs our GEMM, has no communication to hide."""
    if layer.is_expert or layer.explicit_expert_comm:
        return DISPATCHER_COMMUNICATES
    if _group(layer, Options()).size == 1:
        return NOT_PARALLEL
    if isinstance(layer, layers.ColumnParallelLinear) and not _communicates(layer):
        return "disable_grad_reduce leaves the communication to its caller"
    return None
