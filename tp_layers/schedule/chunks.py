"""How a stretch cuts its tokens.

    whole     [ rank 0: 0 1 2 3 | rank 1: 0 1 2 3 ]
    chunk 1   [ rank 0: 1 | rank 1: 1 ]

A chunk takes rows from every rank's shard, so that each chunk's gather and reduce-scatter use all
links. Without sequence parallelism every rank holds all rows, and a chunk is a run of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows
from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.runtime.group import Group


class Chunks:
    def __init__(self, group: Group, shares: Sequence[int], count: int) -> None:
        """`shares` has each rank's rows, or without sequence parallelism only their sum."""
        self.group = group
        self.count = count
        self.rows = sum(shares)
        self.is_sharded = len(shares) > 1
        self._rank = group.rank if self.is_sharded else 0
        self._sizes = [split_sizes(share, count) for share in shares]  # [rank][chunk]
        self._is_even = len(set(shares)) == 1

    def splits(self, index: int) -> list[int] | None:
        """Each rank's rows of that chunk."""
        return [sizes[index] for sizes in self._sizes] if self.is_sharded else None

    def of_shard(self, shard: Tensor) -> list[Tensor]:
        """[this rank's rows..., width] -> views [rows, width]"""
        return list(as_rows(shard).split(self._sizes[self._rank]))

    def of_whole(self, whole: Tensor) -> list[Tensor]:
        """[all rows..., width] -> views [ranks, rows, width], or for unequal shards copies."""
        if self._is_even:
            by_rank = as_rows(whole).unflatten(0, (len(self._sizes), -1))
            return list(by_rank.split(self._sizes[0], 1))
        runs = self._runs(as_rows(whole))
        return [torch.cat(runs[index :: self.count]) for index in range(self.count)]

    def _runs(self, whole: Tensor) -> list[Tensor]:
        return list(whole.split([size for sizes in self._sizes for size in sizes]))


class Joiner:
    """A stretch's last step. It copies each chunk to its place, so that the chunk can be freed."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self.whole: Any = None  # [all rows, width]

    def __call__(self, chunk: Tensor, index: int) -> None:
        if self.whole is None:
            self.whole = chunk.new_empty(self._chunks.rows, chunk.shape[1])
        self.whole = _Place.apply(self.whole, chunk, self._chunks, index)


class _Place(torch.autograd.Function):
    """Unlike assigning to a slice, it does not copy the whole gradient for each chunk."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, chunk: Tensor, chunks: Chunks, index: int) -> Tensor:
        ctx.chunks = chunks
        ctx.index = index
        ctx.mark_dirty(whole)
        places = chunks._runs(whole)[index :: chunks.count]
        torch_compat.foreach_copy_(places, chunk.split([len(place) for place in places]))
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        places = ctx.chunks._runs(grad)[ctx.index :: ctx.chunks.count]
        # The rows of this chunk were unwritten before, so no earlier node reads their gradient.
        return grad, torch.cat(places) if len(places) > 1 else places[0], None, None
