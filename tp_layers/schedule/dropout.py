"""Dropout on chunks, with the mask that the whole tensor would have got."""

from collections.abc import Callable

from torch import Tensor

from tp_layers.schedule.chunks import Chunks


def draw(
    dropout: Callable[[Tensor], Tensor], probability: float, like: Tensor, chunks: Chunks
) -> Callable[[Tensor, int], Tensor]:
    """Draws now, for a tensor like this rank's `like`. The result drops from a chunk [rows, n]."""
    noise = dropout(like.new_ones(like.shape))  # 0, or the scale
    if like.is_cpu:  # there, torch multiplies by this very tensor
        factors = chunks.of_shard(noise)
        return lambda x, index: x * factors[index]
    # An accelerator keeps a byte for each element, and does not round the scale to 16 bits.
    masks = chunks.of_shard(noise != 0)
    scale = 1 / (1 - probability) if probability < 1 else 0.0
    return lambda x, index: x * masks[index] * scale
