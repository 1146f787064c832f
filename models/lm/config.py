"""The shape of a language model."""

from dataclasses import dataclass
from importlib.metadata import version
from math import gcd
from typing import Literal

_OF_LLAMA = ("qkv_bias", "qk_norm", "window", "experts")


@dataclass(frozen=True)
class ModelConfig:
    kind: Literal["gpt", "llama", "lstm"] = "gpt"
    """gpt: LayerNorm, GELU, learned positions. llama: RMSNorm, SwiGLU, rotary positions;
    also Mistral and Qwen."""
    layers: int = 4
    """Transformer blocks, or an LSTM's layers."""
    width: int = 128
    """The hidden size."""
    heads: int = 4
    """Attention heads."""
    kv_heads: int = 0
    """Key and value heads of a llama; 0 means one for each head."""
    head_size: int = 0
    """Of a llama; 0 means width / heads."""
    ffn_width: int = 0
    """The MLP's inner size; 0 means 4 × width."""
    positions: int = 0
    """The longest sequence that the model takes; 0 means the training context."""
    vocab_size: int = 0
    """Rows of the embedding; 0 means the tokenizer's."""
    bias: bool = False
    """Whether a transformer's linear layers have biases."""
    tied: bool = True
    """Whether a transformer's output layer is its embedding."""
    dropout: float = 0.0
    """The probability of dropping an activation or an attention weight in training."""
    gelu: Literal["exact", "tanh"] = "exact"
    """A gpt's activation; tanh is GPT-2's approximation."""
    norm_eps: float = 1e-5
    """The epsilon of LayerNorm or RMSNorm."""
    rope_base: float = 10000.0
    """The base of a llama's rotary frequencies, also called theta."""
    rope_scaling: float = 0.0
    """The factor that stretches rotary positions for long contexts; 0 means none."""
    rope_type: Literal["llama3", "linear", "yarn", "dynamic", "longrope"] = "llama3"
    """How rope_scaling stretches them."""
    rope_positions: int = 8192
    """The context before it was stretched, for llama3, yarn and longrope."""
    rope_options: str = ""
    """Further settings of that rope_type, as a JSON object with transformers' names."""
    qkv_bias: bool = False
    """Biases on a llama's queries, keys and values alone, as in Qwen2."""
    qk_norm: bool = False
    """An RMSNorm on each head of a llama's queries and keys, as in Qwen3."""
    window: int = 0
    """A llama's token sees only this many, itself included, as in Mistral; 0 means all."""
    full_layers: int = 0
    """The first layers, which have no window."""
    experts: int = 0
    """A llama's MLP becomes this many experts of ffn_width each, as in Mixtral; 0 means none."""
    experts_per_token: int = 2
    """The router picks so many for each token, and their weights sum to 1."""

    @property
    def query_groups(self) -> int:
        return self.kv_heads or self.heads

    @property
    def channels(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def ffn(self) -> int:
        return self.ffn_width or 4 * self.width

    def padded_groups(self, tp: int) -> int:
        """The query groups that Megatron builds. Those beyond the model's have zero weights, and
        so zero gradients: they stay zero, and change no result."""
        groups = self.query_groups
        # With fewer groups than ranks, the ranks share out the rows of each key and value head.
        sizes = self.heads, 2 * groups * self.channels
        shares_groups = tp % groups == 0 and not any(size % tp for size in sizes)
        if shares_groups and _megatron_release() >= (0, 16):
            return groups
        return groups + -groups % tp

    def window_of(self, layer: int) -> int:
        return self.window if layer >= self.full_layers else 0

    def why_impossible(self, tp: int, pp: int, ep: int = 1) -> str | None:
        if self.kind != "llama" and (given := [key for key in _OF_LLAMA if getattr(self, key)]):
            return f"model.{given[0]} is for kind = 'llama'"
        if ep > 1 and not self.experts:
            return "ep is for a model with model.experts"
        if self.kind == "lstm":
            return "an LSTM has no pipeline stages: use pp = 1" if pp > 1 else None
        if self.kind == "gpt" and (self.query_groups != self.heads or self.head_size):
            return "model.kv_heads and model.head_size are for kind = 'llama'"
        if self.kind == "llama" and self.channels % 2:
            return f"rotary positions need an even head size, got {self.channels}"
        if self.kind == "llama" and not (self.rope_base > 1 and self.rope_positions):
            return "model.rope_base must be above 1, and model.rope_positions above 0"
        if self.experts and not 2 <= self.experts_per_token <= self.experts:
            return f"model.experts_per_token must be from 2 to model.experts ({self.experts})"
        if self.experts and self.bias:
            return "experts have no biases: use model.bias = false"
        if self.experts and _megatron_release() < (0, 16):
            return "model.experts needs megatron-core 0.16"
        demands = [
            ("model.experts", self.experts, "ep", ep),
            ("model.heads", self.heads, "model.kv_heads", self.query_groups),
            ("model.ffn_width", self.ffn, "tp", tp),
            ("model.layers", self.layers, "pp", pp),
        ]
        if not self.head_size:
            demands.append(("model.width", self.width, "model.heads", self.heads))
        for name, size, divisor_name, divisor in demands:
            if size % divisor:
                return f"{name} ({size}) must divide by {divisor_name} ({divisor})"
        return None


def ranks_per_expert(tp: int, ep: int) -> int:
    """The tensor-parallel ranks that `ep` has not used up split each expert's width."""
    return tp // gcd(tp, ep)


def _megatron_release() -> tuple[int, ...]:
    return tuple(map(int, version("megatron-core").split(".")[:2]))
