"""Attention in rows that hold several examples, none of which may see another.

A mask would rule out the flash kernels, and cost the square of a row's length. Instead, examples of
about one length are gathered into a batch of their own, which takes ordinary causal attention.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_SHORTEST = 32  # examples up to this length share a batch; beyond it, those within a factor of 2


def attend_packed(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
) -> Tensor:
    """[sequence, batch, heads, channels] -> [sequence, batch, heads × channels]

    `positions` [batch, sequence] is on the CPU. It counts from 0 in each example, and is -1 in
    padding, where the result means nothing.
    """
    sources, shapes, back = _batches(positions.numpy().tobytes(), len(positions), query.device)
    sizes = [length * count for length, count in shapes]
    parts = (x.flatten(0, 1).index_select(0, sources).split(sizes) for x in (query, key, value))
    outputs = [
        attend(*(x.unflatten(0, shape) for x in qkv)).flatten(0, 1)
        for shape, *qkv in zip(shapes, *parts, strict=True)
    ]
    return torch.cat(outputs).index_select(0, back).unflatten(0, query.shape[:2])


@functools.lru_cache(16)  # every layer asks, and with a pipeline several micro-batches are open
def _batches(
    raw: bytes, rows: int, device: torch.device
) -> tuple[Tensor, list[tuple[int, int]], Tensor]:
    """The token that each place in the batches takes, their shapes, and each token's place.

    Tokens and places are numbered as [sequence, batch] is flattened.
    """
    positions = np.frombuffer(raw, np.int64).reshape(rows, -1).copy()
    positions[0, 0] = 0  # so that rows of padding alone have a batch too
    following = np.append(positions[:, 1:], np.full((rows, 1), -1), 1)
    row, last = np.nonzero((positions >= 0) & (following <= 0))
    lengths = positions[row, last] + 1
    firsts = (last - lengths + 1) * rows + row
    classes = np.ceil(np.log2(np.maximum(lengths, _SHORTEST)))
    sources: list[np.ndarray] = []
    back = np.zeros(positions.size, np.int64)
    for each in np.unique(classes):
        own = classes == each
        steps = np.arange(lengths[own].max())[:, None]
        tokens = firsts[own] + rows * np.minimum(steps, lengths[own] - 1)  # [length, examples]
        is_real = steps < lengths[own]
        back[tokens[is_real]] = sum(source.size for source in sources) + np.flatnonzero(is_real)
        sources.append(tokens)
    flat = torch.from_numpy(np.concatenate([source.ravel() for source in sources]))
    return flat.to(device), [source.shape for source in sources], torch.from_numpy(back).to(device)
