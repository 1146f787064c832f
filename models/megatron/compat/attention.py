"""Gives the local spec's attention flash kernels and packed sequences.

Stock's forward builds the whole matrix of scores, and ignores `--attention-backend`. It still
runs unless the backend is `flash` or `fused`, or the sequences are packed.
"""

import contextlib
import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from tp_layers.kernels import torch_compat
from tp_layers.kernels.errors import warn_once
from tp_layers.models.attention import attend


def add_flash_and_packing(stock_forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock_forward)
    def forward(
        self: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
        **newer: Any,
    ) -> Tensor:
        inputs, packed = (query, key, value, attention_mask), packed_seq_params
        if packed is not None or self.config.attention_backend.name in ("flash", "fused"):
            offset = getattr(self, "softmax_offset", None)  # not in 0.12
            if attention_bias is None and offset is None and not newer:
                return _forward(self, *inputs, packed)
            warn_once("attention with a bias or a softmax offset builds the matrix of scores")
        return stock_forward(self, *inputs, attn_mask_type, attention_bias, packed, **newer)

    return forward


def dropout_rng(config: Any, dropout: float) -> contextlib.AbstractContextManager[Any]:
    """Gives each rank's heads their own dropout mask, as stock's attention does."""
    forks = dropout and not config.sequence_parallel
    return tensor_parallel.get_cuda_rng_tracker().fork() if forks else contextlib.nullcontext()


def _forward(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, packed: Any
) -> Tensor:
    softmax, causal = layer.scale_mask_softmax, "causal" in layer.attn_mask_type.name
    dropout = layer.attention_dropout.p if layer.training else 0.0
    # With apply_query_key_layer_scaling, stock divides by the layer's number and multiplies back.
    scale = layer.softmax_scale * (softmax.scale or 1)
    window = getattr(softmax, "window_size", None)

    def one(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        visible = None
        if window is not None:
            visible = _within(window, q, k)
        elif mask is not None and not (causal and _is_causal(mask)):
            visible = ~mask
        return attend(q, k, v, dropout, causal=causal, visible=visible, scale=scale)

    with dropout_rng(layer.config, dropout):
        if packed is None or packed.qkv_format == "sbhd":
            return one(query, key, value, mask)
        if packed.qkv_format != "thd":
            raise ValueError(f"packed sequences must be 'thd' or 'sbhd', got {packed.qkv_format!r}")
        return _each_sequence(one, query, key, value, packed)


def _within(window: tuple[int, int], query: Tensor, key: Tensor) -> Tensor:
    """[queries, keys]: each query sees `left` keys before it and `right` after. −1 means all."""
    left, right = (len(key) if size < 0 else size for size in window)
    ahead = len(key) - len(query)
    everything = query.new_ones(len(query), len(key), dtype=torch.bool)
    return everything.triu(ahead - left).tril(ahead + right)


def _each_sequence(
    attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, packed: Any
) -> Tensor:
    """[tokens, heads, channels] -> [tokens, heads × channels], with zeros for the padding."""
    of_queries = packed.cu_seqlens_q, getattr(packed, "cu_seqlens_q_padded", None)
    of_keys = packed.cu_seqlens_kv, getattr(packed, "cu_seqlens_kv_padded", None)
    queries = _sequences(query, *of_queries)
    keys, values = _sequences(key, *of_keys), _sequences(value, *of_keys)
    outputs, width = [], query.shape[1] * value.shape[2]
    for (q, padding), (k, _), (v, _) in zip(queries, keys, values, strict=True):
        out = attention(q, k, v)[:, 0] if len(q) else q.new_zeros(0, width)
        outputs.append(functional.pad(out, (0, 0, 0, padding)) if padding else out)
    return torch.cat(outputs)


def _sequences(tokens: Tensor, ends: Tensor, padded: Tensor | None) -> list[tuple[Tensor, int]]:
    """Each sequence as [length, 1, heads, channels], and the number of padding rows after it."""
    lengths = [end - first for first, end in pairwise(_as_list(ends))]
    starts = [*_as_list(ends if padded is None else padded)[:-1], len(tokens)]
    slots = [end - first for first, end in pairwise(starts)]
    if starts[0] or any(not 0 <= n <= slot for n, slot in zip(lengths, slots, strict=True)):
        raise ValueError(f"cu_seqlens {_as_list(ends)} do not fit a pack of {len(tokens)} tokens")
    pieces = tokens[:, None].split(slots)
    return [(x[:n], len(x) - n) for x, n in zip(pieces, lengths, strict=True)]


def _once_for_each_tensor(function: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Reading a GPU's tensor makes the host wait. So only a micro-batch's first layer does."""
    answers = WeakIdKeyDictionary()

    def remembering(tensor: Tensor) -> Any:
        version = torch_compat.version(tensor)
        if answers.get(tensor, (None,))[0] != version:
            answers[tensor] = version, function(tensor)
        return answers[tensor][1]

    return remembering


_as_list = _once_for_each_tensor(Tensor.tolist)


@_once_for_each_tensor
def _is_causal(mask: Tensor) -> bool:
    """Whether it hides the future and nothing else. Flash kernels take no other mask."""
    queries, keys = mask.shape[-2:]
    future = mask.new_ones(queries, keys).triu(1 + keys - queries)
    return torch.equal(mask, future.expand_as(mask))
