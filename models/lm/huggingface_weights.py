"""Hugging Face's names and layouts for the weights of GPT-2, and of Llama and its relatives."""

import re
from collections.abc import Callable, Iterator, Mapping

import torch
from einops import rearrange
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.stored import Joined, Source
from tp_layers.models.lm.weights import shapes_of

# Our module -> Hugging Face's. Where it has several, ours holds their weights in one tensor.
_MODULES = {
    "gpt": {
        "embedding": ["transformer.wte"],
        "positions": ["transformer.wpe"],
        "layers.N.attention_norm": ["transformer.h.N.ln_1"],
        "layers.N.qkv": ["transformer.h.N.attn.c_attn"],
        "layers.N.attention_out": ["transformer.h.N.attn.c_proj"],
        "layers.N.mlp_norm": ["transformer.h.N.ln_2"],
        "layers.N.mlp_in": ["transformer.h.N.mlp.c_fc"],
        "layers.N.mlp_out": ["transformer.h.N.mlp.c_proj"],
        "final_norm": ["transformer.ln_f"],
        "output": ["lm_head"],
    },
    "llama": {
        "embedding": ["model.embed_tokens"],
        "layers.N.attention_norm": ["model.layers.N.input_layernorm"],
        "layers.N.qkv": [f"model.layers.N.self_attn.{x}_proj" for x in "qkv"],
        "layers.N.q_norm": ["model.layers.N.self_attn.q_norm"],
        "layers.N.k_norm": ["model.layers.N.self_attn.k_norm"],
        "layers.N.attention_out": ["model.layers.N.self_attn.o_proj"],
        "layers.N.mlp_norm": ["model.layers.N.post_attention_layernorm"],
        "layers.N.mlp_in": [f"model.layers.N.mlp.{x}_proj" for x in ("gate", "up")],
        "layers.N.mlp_out": ["model.layers.N.mlp.down_proj"],
        "final_norm": ["model.norm"],
        "output": ["lm_head"],
    },
}
# For a mixture, as its files have them: Qwen3-MoE's with norms on q and k, else Mixtral's.
_EXPERTS = {
    True: ("mlp", ["gate_proj", "up_proj"], ["down_proj"]),
    False: ("block_sparse_moe", ["w1", "w3"], ["w2"]),
}


def their_shapes(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The tensors that Hugging Face's files must hold."""
    for name, (rows, *rest) in shapes_of(config):
        keys = their_names(config, name)
        sizes = _rows_of_qkv(config) if len(keys) == 3 else [rows // len(keys)] * len(keys)
        for key, size in zip(keys, sizes, strict=True):
            yield key, (*rest, size) if _is_conv1d(config, key) else (size, *rest)


def source_from(config: ModelConfig, theirs: Mapping[str, Tensor]) -> Source:
    """Our unsharded tensors by name, as views of Hugging Face's."""

    def view(name: str) -> Joined:
        parts = [_oriented(config, key, theirs[key]) for key in their_names(config, name)]
        if ".qkv." not in name:
            return Joined(parts)
        qkv = parts if len(parts) == 3 else parts[0].split(_rows_of_qkv(config))
        groups = zip(*(part.chunk(config.query_groups) for part in qkv), strict=True)
        return Joined([piece for group in groups for piece in group])

    return view


def weights_to(
    config: ModelConfig, names: list[str], ours: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        whole, keys = ours(name), their_names(config, name)
        parts = list(whole.chunk(len(keys)))
        if ".qkv." in name:
            groups = rearrange(whole, "(g r) ... -> g r ...", g=config.query_groups)
            rows = [size // config.query_groups for size in _rows_of_qkv(config)]
            parts = [rearrange(part, "g r ... -> (g r) ...") for part in groups.split(rows, 1)]
            parts = parts if len(keys) == 3 else [torch.cat(parts)]
        for key, part in zip(keys, parts, strict=True):
            yield key, _oriented(config, key, part).clone(memory_format=torch.contiguous_format)
            if _is_conv1d(config, key) and not config.bias:  # their GPT-2 always has biases
                yield key.removesuffix("weight") + "bias", part.new_zeros(len(part))


def their_names(config: ModelConfig, name: str) -> list[str]:
    module, _, attribute = name.rpartition(".")
    if match := re.fullmatch(r"(layers\.\d+)\.(?:router|(experts\.\d+)\.mlp_(in|out))", module):
        block, into, out_of = _EXPERTS[config.qk_norm]
        parts = [f"{match[2]}.{part}" for part in (into if match[3] == "in" else out_of)]
        return [
            f"model.{match[1]}.{block}.{p}.{attribute}" for p in (parts if match[2] else ["gate"])
        ]
    layer = re.search(r"\d+", module)
    modules = _MODULES[config.kind][re.sub(r"\d+", "N", module)]
    return [f"{theirs.replace('N', layer[0] if layer else '')}.{attribute}" for theirs in modules]


def _rows_of_qkv(config: ModelConfig) -> list[int]:
    return [config.channels * n for n in (config.heads, config.query_groups, config.query_groups)]


def _is_conv1d(config: ModelConfig, key: str) -> bool:
    return config.kind == "gpt" and ".c_" in key and key.endswith("weight")


def _oriented(config: ModelConfig, key: str, tensor: Tensor) -> Tensor:
    """GPT-2 keeps its linear weights as [in, out]."""
    return tensor.T if _is_conv1d(config, key) else tensor
