"""Attention through torch's `scaled_dot_product_attention`, which never keeps the scores."""

import functools
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tp_layers.kernels.compute.gemm import cpu_must_widen

_QUERY_BLOCK = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    *,
    causal: bool = True,
    visible: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """[sequence, batch, heads, channels] -> [sequence, batch, heads × value's channels]

    Keys and values may have fewer heads. With `causal`, the last query sees the last key.
    `visible` [batch or 1, 1, queries or 1, keys] takes the place of `causal`.
    """
    q, k, v = (x.permute(1, 2, 0, 3).to(_dtype_for(query)) for x in (query, key, value))
    (queries, channels), keys = q.shape[2:], k.shape[2]
    if visible is None and causal and 1 < queries != keys:
        visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if v.shape[3] < channels:  # as in multi-latent attention; flash kernels take only one size
        v = functional.pad(v, (0, channels - v.shape[3]))
    out = _attend(q, k, v, dropout, causal and visible is None and queries > 1, visible, scale)
    return out[..., : value.shape[3]].permute(2, 0, 1, 3).flatten(2).to(query.dtype)


def attend_in_window(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Causal `attend`, where a query sees only the last `window` keys up to its own.

    Queries go by blocks, each with the keys in its reach, so that time and memory grow with the
    window and not with the square of the sequence.
    """
    cached, block, outputs = len(key) - len(query), max(window, _QUERY_BLOCK), []
    for first, q in zip(range(cached, len(key), block), query.split(block), strict=True):
        end, visible = first + len(q), None
        start = max(0, end - window if len(q) == 1 else first - window)
        if end - start > window:  # else flash kernels can take it, with no mask
            band = _band(block, window, _dtype_for(query), query.device)
            visible = band[: len(q), window - (first - start) : window + len(q)]
        k, v = key[start:end], value[start:end]
        outputs.append(attend(q, k, v, dropout, visible=visible, scale=scale))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


@functools.lru_cache(1)
def _band(block: int, window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[block, window + block]: query i is at key window + i. All layers and blocks share it.

    It is 0 or −inf, since each call would make and keep such a copy of a boolean mask.
    """
    seen = torch.ones(block, window + block, dtype=torch.bool, device=device).triu(1).tril(window)
    if device.type == "npu":  # whose fused kernel takes only a boolean one
        return seen
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _dtype_for(query: Tensor) -> torch.dtype:
    return torch.float32 if query.is_cpu and cpu_must_widen(query.dtype) else query.dtype


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    causal: bool,
    visible: Tensor | None,
    scale: float | None,
) -> Tensor:
    """All are [batch, heads, sequence, channels]."""
    # On a GPU, fp32 and masks go to the memory-efficient kernel, which takes no grouped queries.
    if not q.is_cpu and (q.dtype == torch.float32 or visible is not None):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    attention = functools.partial(
        functional.scaled_dot_product_attention,
        dropout_p=dropout,
        scale=scale,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    length = q.shape[2]
    if not (q.is_cpu and dropout and length > _QUERY_BLOCK):
        return attention(q, k, v, visible, is_causal=causal)

    # The CPU's kernel has no dropout, and its fallback keeps the scores: recompute them by block.
    def block(first: int, end: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = None
        if causal:
            mask = torch.ones(end - first, end, dtype=torch.bool).tril(first)
            k, v = k[:, :, :end], v[:, :, :end]
        elif visible is not None:
            mask = visible.expand(*visible.shape[:-2], length, -1)[..., first:end, :]
        return attention(q[:, :, first:end], k, v, mask)

    ends = pairwise([*range(0, length, _QUERY_BLOCK), length])
    return torch.cat([checkpoint(block, *span, q, k, v, use_reentrant=False) for span in ends], 2)
