"""Whether a part of a Megatron model does just what a stretch would do in its place."""

import contextlib
import weakref
from typing import Any

import torch
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import VocabParallelEmbedding
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from tp_layers.kernels import torch_compat
from tp_layers.models.megatron.patch import families
from tp_layers.models.megatron.patch.forwards import is_foreign
from tp_layers.models.megatron.patch.hooks import has_hooks
from tp_layers.models.megatron.patch.stock_code import StockCode, is_stock, methods_of
from tp_layers.schedule.shadows import shadowed

METHODS: dict[Any, tuple[str, ...]] = {
    TransformerLayer: methods_of(
        TransformerLayer,
        *("_forward_attention", "_forward_mlp", "_forward_pre_mlp_layernorm", "_forward_post_mlp"),
        *("_run_input_layernorm", "_apply_self_attn_bda_step", "_run_mlp", "_apply_mlp_bda_step"),
    ),
    SelfAttention: methods_of(SelfAttention, "get_query_key_value_tensors"),
    MLP: ("forward",),
    LanguageModelEmbedding: ("forward",),
    VocabParallelEmbedding: ("forward",),
}
_STOCK_CODE = {cls: StockCode({cls: names}) for cls, names in METHODS.items()}

# What changes the layer between its parts, on the layer or in its config.
_RECOMPUTED = ("recompute_input_layernorm", "recompute_pre_mlp_layernorm", "recompute_mlp")
_OPTIONS = (
    *("fp32_residual_connection", "fine_grained_activation_offloading", "cpu_offloading"),
    *("enable_cuda_graph", "external_cuda_graph", "inference_fuse_tp_communication"),
    *("fused_residual_rmsnorm", "enable_mhc_connections", "fp8", "fp4"),
)
_ATTENTION_PARTS = {"core_attention", "linear_qkv", "linear_proj", "q_layernorm", "k_layernorm"}

_has_plain_dataflow = weakref.WeakKeyDictionary[nn.Module, bool]()


def linears_of(layer: Any) -> tuple[Any, Any, Any, Any]:
    """In the order of a stretch, but with this layer's own QKV."""
    attention = layer.self_attention
    return attention.linear_proj, layer.mlp.linear_fc1, layer.mlp.linear_fc2, attention.linear_qkv


def why_not_layer(layer: Any) -> str | None:
    """Hooks on the layer itself do no harm to the stretch within it."""
    parts = (layer, TransformerLayer), (layer.self_attention, SelfAttention), (layer.mlp, MLP)
    for module, cls in parts:
        if reason := why_not_stock(module, cls):
            return reason
    if not isinstance(layer.cross_attention, IdentityOp):
        return "it has cross-attention"
    if unknown := set(torch_compat.children(layer.self_attention)) - _ATTENTION_PARTS:
        return f"its attention has a {min(unknown)}"
    if reason := _why_not_options(layer):
        return reason
    for name, module in layer.named_modules():
        # What lies between attention's two linear layers runs as it always does.
        is_skipped = not name.startswith("self_attention.") or ".linear_" in name
        if name and is_skipped and has_hooks(module):
            return f"its {name} has a hook"
    for norm in (layer.input_layernorm, layer.pre_mlp_layernorm):
        if not is_norm(norm):
            return f"its {type(norm).__name__} is not known to treat each token alone"
    for linear in linears_of(layer):
        if reason := why_not_linear(linear, layer.config):
            return reason
    if not all(
        is_stock(bda, "get_bias_dropout_add") for bda in (layer.self_attn_bda, layer.mlp_bda)
    ):
        return "it has a bias_dropout_add of its own"
    return None


def why_not_dataflow(layer: Any, forward: Any) -> str | None:
    """Megatron's layer grows with every release. So its `forward` is tried once, on stand-ins."""
    if layer not in _has_plain_dataflow:
        _has_plain_dataflow[layer] = _adds_two_branches(layer, forward)
    return None if _has_plain_dataflow[layer] else "it is not two residual branches in turn"


def why_not_linear(layer: Any, config: Any) -> str | None:
    name = type(layer).__name__
    if not isinstance(layer, families.CLASSES) or not families.is_fused(layer.forward):
        return f"its {name} does not run our forward"
    base = families.base_of(layer)
    reason = families.fallback_reason(layer, base) or families.FAMILIES[base].why_not_in_stretch(
        layer
    )
    if reason is None and layer.sequence_parallel != config.sequence_parallel:
        reason = "its sequence_parallel is not the model's"
    if reason is None and layer.weight is not None and is_foreign(type(layer.weight)):
        reason = f"its weight is a {type(layer.weight).__name__}"
    return reason and f"for its {name}, {reason}"


def why_not_stock(module: Any, cls: Any) -> str | None:
    name = type(module).__name__
    if not isinstance(module, cls):
        return f"its {name} is no {cls.__name__}"
    for method in METHODS[cls]:
        if method in vars(module) or getattr(type(module), method) is not getattr(cls, method):
            return f"this {name} has a {method} of its own"
    replaced = _STOCK_CODE[cls].replaced()
    return replaced and f"{replaced} has been replaced"


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, IdentityOp) or type(module).__name__.endswith(
        ("LayerNorm", "RMSNorm")
    )


def _why_not_options(layer: Any) -> str | None:
    config = vars(layer.config)
    for name in _RECOMPUTED:
        if vars(layer).get(name):
            return f"{name} is on"
    for name in _OPTIONS:
        if config.get(name):
            return f"{name} is on"
    if config.get("cuda_graph_impl", "none") != "none":
        return "it runs in a CUDA graph"
    return (
        "mlp_chunks_for_training is set" if config.get("mlp_chunks_for_training", 1) > 1 else None
    )


def _adds_two_branches(layer: Any, forward: Any) -> bool:
    def add(*_: object) -> Any:
        return lambda branch, residual, probability: residual + 2 * branch[0]

    stand_ins = {
        "input_layernorm": lambda x: 3 * x + 1,
        "self_attention": lambda x, *_, **__: (x.sin(), None),
        "pre_mlp_layernorm": lambda x: 5 * x - 1,
        "mlp": lambda x, *_, **__: (x.cos(), None),
    }
    x = torch.arange(8.0, device="cpu").view(4, 1, 2)
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(shadowed(layer, self_attn_bda=add, mlp_bda=add))
        for name, stand_in in stand_ins.items():
            stack.enter_context(shadowed(getattr(layer, name), forward=stand_in))
        try:
            output, _ = forward(layer, x, attention_mask=None)
        except Exception:  # it does something that these tensors are not fit for
            return False
    middle = x + 2 * (3 * x + 1).sin()
    return isinstance(output, Tensor) and torch.equal(output, middle + 2 * (5 * middle - 1).cos())
