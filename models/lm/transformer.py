"""GPT-2, and Llama with its relatives, as megatron-core's GPTModel."""

import functools
import inspect
from typing import Any

import torch
from megatron.core import parallel_state, process_groups_config
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from tp_layers.models.attention import attend, attend_in_window
from tp_layers.models.lm import rotary
from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.language_model import (
    Runtime,
    common_options,
    padded_vocabulary,
    token_losses,
)
from tp_layers.models.megatron.compat.attention import dropout_rng
from tp_layers.models.packed_attention import attend_packed
from tp_layers.schedule.shadows import shadowed

_FIRST_CACHE = 512  # tokens; one for all of a model's positions could take gigabytes
_RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective"},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
}


class CausalAttention(nn.Module):
    """In place of the local spec's attention, which builds the whole matrix of scores."""

    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self.config = config
        self.window = 0
        self.scale: float | None = None

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, packed: Tensor | None, **_: Any
    ) -> Tensor:
        """[sequence, batch, heads, channels] -> [sequence, batch, heads × channels]

        Packed rows' positions come in the mask's place, and so reach a recomputed layer too.
        """
        dropout = self.config.attention_dropout if self.training else 0.0
        attention: Any = functools.partial(attend, dropout=dropout, scale=self.scale)
        if self.window:
            attention = functools.partial(
                attend_in_window, window=self.window, **attention.keywords
            )
        with dropout_rng(self.config, dropout):
            if packed is None:
                return attention(query, key, value)
            return attend_packed(attention, query, key, value, packed)


def _process_groups() -> dict[str, Any]:
    """megatron-core 0.21 deprecates leaving them out, and the oldest releases do not take them."""
    if "pg_collection" not in inspect.signature(GPTModel.__init__).parameters:
        return {}
    return {"pg_collection": process_groups_config.ProcessGroupCollection.use_mpu_process_groups()}


def _expert_options(model: ModelConfig, runtime: Runtime) -> dict[str, Any]:
    if not model.experts:
        return {}
    return {
        "num_moe_experts": model.experts,
        "moe_ffn_hidden_size": model.ffn,
        "moe_router_topk": model.experts_per_token,
        "moe_aux_loss_coeff": runtime.balance_loss,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }


class Transformer(GPTModel):
    def __init__(self, model: ModelConfig, runtime: Runtime) -> None:
        llama = model.kind == "llama"
        gelu = (
            functional.gelu
            if model.gelu == "exact"
            else functools.partial(functional.gelu, approximate="tanh")
        )
        groups = model.padded_groups(parallel_state.get_tensor_model_parallel_world_size())
        config = TransformerConfig(
            **common_options(model, runtime),
            **_RECOMPUTE[runtime.recompute],
            **_expert_options(model, runtime),
            num_attention_heads=model.heads // model.query_groups * groups,
            num_query_groups=groups,
            kv_channels=model.channels,
            ffn_hidden_size=model.ffn,
            normalization="RMSNorm" if llama else "LayerNorm",
            layernorm_epsilon=model.norm_eps,
            gated_linear_unit=llama,
            activation_func=functional.silu if llama else gelu,
            add_bias_linear=model.bias,
            add_qkv_bias=model.qkv_bias,
            qk_layernorm=model.qk_norm,
            hidden_dropout=model.dropout,
            attention_dropout=model.dropout,
            gradient_accumulation_fusion=True,
        )
        spec = get_gpt_layer_local_spec(
            model.experts or None, normalization=config.normalization, qk_layernorm=model.qk_norm
        )
        spec.submodules.self_attention.submodules.core_attention = CausalAttention
        super().__init__(
            config,
            spec,
            padded_vocabulary(model.vocab_size),
            model.positions,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model.tied,
            position_embedding_type="rope" if llama else "learned_absolute",
            **_process_groups(),
        )
        self.shape = model
        if llama:
            gain = rotary.frequencies(model)[1]
            for layer in self.decoder.layers:
                attention = layer.self_attention.core_attention
                attention.window = model.window_of(layer.layer_number - 1)
                attention.scale = gain**2 / model.channels**0.5

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        packed: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """tokens [batch, sequence] -> each token's loss, or without labels the logits.

        `packed` is on the CPU, and has each token's position in its example, or -1 in padding.
        """
        cache = options.get("inference_context")
        first = 0 if cache is None else cache.sequence_len_offset
        length = first + tokens.shape[1]
        positions = torch.arange(first, length, device=tokens.device)[None]
        if packed is not None:
            length = int(packed.max()) + 1
            positions = packed.clamp(min=0).to(tokens.device, non_blocking=True)
        inputs = tokens, positions.expand_as(tokens), packed
        if self.shape.kind != "llama":
            return super().forward(*inputs, labels=labels, **options)
        if cache is not None:  # Megatron cuts out those of the new tokens
            positions = torch.arange(cache.max_sequence_length, device=tokens.device)[None]
        angles = rotary.angles(self.shape, positions, length)
        with shadowed(self.rotary_pos_emb, forward=lambda *_, **__: angles):
            return super().forward(*inputs, labels=labels, **options)

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor) -> Tensor:
        return token_losses(logits, labels, self.shape.vocab_size)

    def next_logits(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits that follow tokens [length]. `cache` is the previous call's, or None."""
        positions = self.shape.positions
        # A full cache is built again, larger. Beyond the model's positions that happens for every
        # token, since dropping the oldest moves all the others.
        if cache is None or len(tokens) > cache.max_sequence_length:
            room = min(positions, max(_FIRST_CACHE, 2 * len(tokens)))
            cache, tokens = StaticInferenceContext(1, room), tokens[-positions:]
        new = tokens[cache.sequence_len_offset :]
        logits = self(new[None], inference_context=cache, runtime_gather_output=True)
        cache.sequence_len_offset += len(new)
        return logits[0, -1, : self.shape.vocab_size], cache
