"""A language model's weights as whole tensors, named the same at any TP, PP and EP size.

Checkpoints, Hugging Face models and random initialisation are all cut into shards here.
A transformer's names, with N for the layer:

    embedding.weight   positions.weight   output.weight   final_norm.*
    layers.N.{attention_norm, qkv, q_norm, k_norm, attention_out, mlp_norm, mlp_in, mlp_out}.*
    layers.N.router.weight   layers.N.experts.E.{mlp_in, mlp_out}.weight   in an MLP's place

qkv's rows go by query group, each holding its query heads, its key and its value. A llama's
mlp_in is the gate above the up projection. An LSTM's names are embedding.weight, head.*, and
nn.LSTM's under `lstm.`.
"""

import math
import re
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_layers.dtensor.moves import padded
from tp_layers.kernels.runtime.group import Group, group_of
from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.stored import Source, Stored
from tp_layers.module import ShardedModule
from tp_layers.sharding import Sharding

_BY_VOCABULARY = ("embedding.weight", "output.weight", "head.weight", "head.bias")

_RENAMED = {
    "embedding.word_embeddings.": "embedding.",
    "embedding.position_embeddings.": "positions.",
    "output_layer.": "output.",
    "decoder.final_layernorm.": "final_norm.",
    "decoder.layers.": "layers.",
    "input_layernorm.": "attention_norm.",
    "self_attention.linear_qkv.": "qkv.",
    "self_attention.q_layernorm.": "q_norm.",
    "self_attention.k_layernorm.": "k_norm.",
    "self_attention.linear_proj.": "attention_out.",
    "pre_mlp_layernorm.": "mlp_norm.",
    "mlp.router.": "router.",
    "mlp.experts.local_experts.": "experts.",
    "mlp.linear_fc": "linear_fc",
    "linear_fc1.": "mlp_in.",
    "linear_fc2.": "mlp_out.",
}


class ShapeError(ValueError):
    """Stored weights do not fit the model that their config describes."""


class Shard(NamedTuple):
    name: str
    parameter: nn.Parameter
    sharding: Sharding  # its whole_shape includes the padding
    group: Group  # the ranks that it is cut over
    size: int | None = None  # of the sharded dimension without its padding, if it may have any

    @property
    def is_of_expert(self) -> bool:
        return ".experts." in self.name

    def fits(self, stored: torch.Size) -> bool:
        """A tensor may come with any layout's padding."""
        shape = list(self.sharding.whole_shape)
        dim = self.sharding.dim
        if self.size is not None and dim is not None and len(stored) == len(shape):
            shape[dim] = max(self.size, stored[dim])
        return list(stored) == shape

    def cut(self, whole: Stored) -> Tensor:
        """A copy of this rank's shard, for which no more of `whole` is read."""
        shape, dim, blocks = self.sharding
        if not self.fits(whole.shape):
            raise ShapeError(f"{self.name} has shape {list(whole.shape)}, not {list(shape)}")
        if dim is None:
            return whole.narrow(0, 0, shape[0]).clone()
        block = shape[dim] // blocks
        own = self.group.own(block)
        length = own.stop - own.start
        if self.size is not None:
            first, end = (min(index, self.size) for index in (own.start, own.stop))
            return padded(whole.narrow(dim, first, end - first), dim, length).clone()
        starts = range(own.start, own.start + blocks * block, block)
        return torch.cat([whole.narrow(dim, start, length) for start in starts], dim)


def unpadded(config: ModelConfig, name: str) -> tuple[int, int | None]:
    """A dimension and its size in the model. A layout may add zeros to it, so that it divides."""
    if name in _BY_VOCABULARY:
        return 0, config.vocab_size
    if ".qkv." in name:
        return 0, (config.heads + 2 * config.query_groups) * config.channels
    if name.endswith(".attention_out.weight"):
        return 1, config.heads * config.channels
    return 0, None


def without_padding(config: ModelConfig, name: str, whole: Tensor) -> Tensor:
    dim, size = unpadded(config, name)
    return whole if size is None else whole.narrow(dim, 0, size)


def shapes_of(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """A transformer's unsharded tensors, without building it."""
    width, is_gpt = config.width, config.kind == "gpt"
    queries, keys = config.heads * config.channels, config.query_groups * config.channels

    def module(name: str, *shape: int, bias: bool = False) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"{name}.weight", shape), *[(f"{name}.bias", shape[:1])] * bias]

    yield from module("embedding", config.vocab_size, width)
    if is_gpt:
        yield from module("positions", config.positions, width)
    for layer in (f"layers.{number}" for number in range(config.layers)):
        bias, inner = config.bias, config.ffn if is_gpt else 2 * config.ffn
        yield from module(f"{layer}.attention_norm", width, bias=is_gpt)
        yield from module(f"{layer}.qkv", queries + 2 * keys, width, bias=bias or config.qkv_bias)
        if config.qk_norm:
            yield from module(f"{layer}.q_norm", config.channels)
            yield from module(f"{layer}.k_norm", config.channels)
        yield from module(f"{layer}.attention_out", width, queries, bias=bias)
        yield from module(f"{layer}.mlp_norm", width, bias=is_gpt)
        if config.experts:
            yield from module(f"{layer}.router", config.experts, width)
        for mlp in [f"{layer}.experts.{expert}" for expert in range(config.experts)] or [layer]:
            yield from module(f"{mlp}.mlp_in", inner, width, bias=bias)
            yield from module(f"{mlp}.mlp_out", width, config.ffn, bias=bias)
    yield from module("final_norm", width, bias=is_gpt)
    if not config.tied:
        yield from module("output", config.vocab_size, width)


def shards_of(model: Any) -> list[Shard]:
    shards = []
    for local_name, parameter in model.named_parameters():
        name = _stable_name(model, local_name)
        owner_name, _, attribute = local_name.rpartition(".")
        owner = model.get_submodule(owner_name)
        group = group_of(owner.tp_group if ".experts." in name else None)
        if isinstance(owner, ShardedModule):
            sharding = owner.shardings[attribute]
        elif getattr(parameter, "tensor_model_parallel", False):
            shape = list(parameter.shape)
            shape[parameter.partition_dim] *= group.size
            blocks = 2 if ".mlp_in." in name and model.shape.kind == "llama" else 1
            sharding = Sharding(tuple(shape), parameter.partition_dim, blocks)
        else:
            sharding = Sharding(tuple(parameter.shape), None)
        shards.append(Shard(name, parameter, sharding, group, unpadded(model.shape, name)[1]))
    return shards


def _stable_name(model: Any, name: str) -> str:
    for megatrons, ours in _RENAMED.items():
        name = name.replace(megatrons, ours)
    if match := re.match(r"layers\.(\d+)", name):  # numbered within the pipeline stage
        layer = model.decoder.layers[int(match[1])]
        name = f"layers.{layer.layer_number - 1}{name[match.end() :]}"
        if match := re.search(r"(?<=experts\.)\d+", name):  # numbered within this rank
            expert = layer.mlp.local_expert_indices[int(match[0])]
            name = f"{name[: match.start()]}{expert}{name[match.end() :]}"
    return "embedding.weight" if name == "output.weight" and model.shape.tied else name


@torch.no_grad()
def load_weights(model: Any, source: Source) -> None:
    for shard in shards_of(model):
        whole = source(shard.name)
        if shard.name in _BY_VOCABULARY and whole.shape[0] < shard.size:  # type: ignore[operator]
            raise ShapeError(f"{shard.name} has {whole.shape[0]} rows for {shard.size} tokens")
        shard.parameter.copy_(shard.cut(whole))


def random_weights(model: Any, seed: int) -> Source:
    """Each tensor from a seed of its own, so that a seed gives one model at any layout."""
    config: ModelConfig = model.shape
    shapes = {shard.name: shard.sharding.whole_shape for shard in shards_of(model)}

    def draw(name: str) -> Tensor:
        whole = without_padding(config, name, torch.empty(shapes[name])).contiguous()
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        if config.kind == "lstm":  # as torch's modules do
            if name == "embedding.weight":
                return whole.normal_(generator=generator)
            bound = 1 / math.sqrt(config.width)
            return whole.uniform_(-bound, bound, generator=generator)
        if whole.dim() == 1:
            return whole.fill_(name.endswith("norm.weight"))
        # As GPT-2: layers that add to the residual stream start smaller in a deeper model.
        std = 0.02 / math.sqrt(2 * config.layers) if name.endswith("_out.weight") else 0.02
        return whole.normal_(std=std, generator=generator)

    return draw
