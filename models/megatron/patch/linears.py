"""Fused forward passes for Megatron's own ColumnParallelLinear and RowParallelLinear.

Attributes are read at every call, since Megatron changes some after construction.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from torch import Tensor

from tp_layers import functional
from tp_layers.autograd import Plan
from tp_layers.collectives import gather_features, split_features
from tp_layers.kernels.runtime.group import Group, group_of
from tp_layers.models.megatron.patch.main_grad import MainGrad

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


def _communicates(column: Any) -> bool:
    return column.sequence_parallel or column.allreduce_dgrad or not column.disable_grad_reduce


def _group(layer: Any, options: Options) -> Group:
    group = getattr(layer, "tp_group", None)  # not in 0.12
    if group is None and layer.is_expert:
        group = parallel_state.get_expert_tensor_parallel_group()
    return options.on(group)


def _plan(layer: Any, weight: Tensor, group: Group | None, options: Options) -> Plan:
    sink = None
    if layer.gradient_accumulation_fusion:
        sink = MainGrad(weight, overwrite=hasattr(weight, "__fsdp_param__"))
    if group is None or layer.explicit_expert_comm:
        return Plan(None, False, sink=sink)
    features = layer.input_size if hasattr(layer, "input_is_parallel") else layer.output_size
    return Plan(group, layer.sequence_parallel, options.keep_gathered, sink, features)


FORWARDS: dict[Any, Callable[..., Output]] = {
    layers.ColumnParallelLinear: _column_forward,
    layers.RowParallelLinear: _row_forward,
}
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


def why_left(layer: Any) -> str | None:
    """Why this layer must run stock's forward, or None if ours can take its place."""
    if getattr(layer, "gtp_remat_size", 1) > 1:
        return "gtp_remat_size shards its weight further"
    if getattr(layer, "grad_output_buffer", None) is not None:
        return "defer_embedding_wgrad_compute is on"
    if getattr(layer.config, "cpu_offloading", False):
        return "cpu_offloading is on"
    if getattr(layer, "use_inference_optimized_all_gather", False):
        return "it uses the inference-optimized all-gather"
    matmul = getattr(layer, "_forward_impl", None)
    if matmul is not None and getattr(matmul, "__module__", None) != layers.__name__:
        return "another library has replaced its matmul"
    for cls, name, default in _NEWER_OPTIONS:
        if isinstance(layer, cls) and getattr(layer, name, default) is not default:
            return f"its option {name} is not supported"
    return None


why_expected_left = why_left  # nothing above depends on the call


def why_not_overlapped(layer: Any) -> str | None:
    """Why this layer, though it runs our GEMM, has no communication to hide."""
    if layer.is_expert or layer.explicit_expert_comm:
        return DISPATCHER_COMMUNICATES
    if _group(layer, Options()).size == 1:
        return NOT_PARALLEL
    if isinstance(layer, layers.ColumnParallelLinear) and not _communicates(layer):
        return "disable_grad_reduce leaves the communication to its caller"
    return None
