"""Differentiable moves for DTensor's shards.

DTensor cuts as `torch.chunk` does and the kernels as `torch.tensor_split` does. The two agree
when the size divides, so an uneven dimension is padded for the move.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers import collectives
from tp_layers.kernels import ops
from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.kernels.runtime.group import Group


def chunk(total: int, rank: int, size: int) -> tuple[int, int]:
    """The start and the length of a rank's shard."""
    longest = ceil_div(total, size)
    start = min(total, rank * longest)
    return start, min(longest, total - start)


def padded(x: Tensor, dim: int, length: int) -> Tensor:
    if x.shape[dim] == length:
        return x
    return torch.nn.functional.pad(
        x, (0, 0) * (x.dim() - 1 - dim % x.dim()) + (0, length - x.shape[dim])
    )


def trimmed(x: Tensor, dim: int, length: int) -> Tensor:
    return x if x.shape[dim] == length else x.narrow(dim, 0, length)


def gather_features(shard: Tensor, group: Group, total: int) -> Tensor:
    longest = ceil_div(total, group.size)
    whole = collectives.gather_features(padded(shard, -1, longest), group, longest * group.size)
    return trimmed(whole, -1, total).contiguous()


def split_features(whole: Tensor, group: Group) -> Tensor:
    total = whole.shape[-1]
    even = padded(whole, -1, ceil_div(total, group.size) * group.size)
    return trimmed(
        collectives.split_features(even, group), -1, chunk(total, group.rank, group.size)[1]
    )


class BlockAllToAll(NamedTuple):
    """An all-to-all from DTensor's shard of a fused weight to a share of each of its blocks.

    On two ranks, DTensor puts all of [gate; up]'s gate on the first, but each rank computes with
    half of the gate and half of up. Storing it that way would make checkpoints depend on the
    rank count, so the rows are exchanged in every forward pass instead.
    """

    pieces: list[tuple[int, int]]  # the start and length of what this rank sends, in order
    rows: list[list[int]]  # [sender][receiver]
    group: Group

    @classmethod
    def of(
        cls,
        blocks: Sequence[int],
        group: Group,
        share: Callable[[int, int, int], tuple[int, int]] = chunk,
    ) -> "BlockAllToAll | None":
        """None if every rank already holds what it needs. `share` cuts one block."""

        def overlaps(source: int, target: int) -> list[tuple[int, int]]:
            (first, held), found = chunk(sum(blocks), source, group.size), []
            for index, block in enumerate(blocks):
                start, length = share(block, target, group.size)
                start += sum(blocks[:index]) - first
                low, high = max(start, 0), min(start + length, held)
                found += [(low, high - low)] if low < high else []
            return found

        def rows(source: int, target: int) -> int:
            return sum(length for _, length in overlaps(source, target))

        ranks = range(group.size)
        if all(rows(rank, rank) == chunk(sum(blocks), rank, group.size)[1] for rank in ranks):
            return None
        pieces = [piece for target in ranks for piece in overlaps(group.rank, target)]
        return cls(pieces, [[rows(source, target) for target in ranks] for source in ranks], group)


def dealt(shard: Tensor, dim: int, deal: BlockAllToAll | None) -> Tensor:
    if deal is None:
        return shard
    rows = shard.movedim(dim, 0)
    ordered = sorted(deal.pieces)
    if ordered != deal.pieces:
        parts = rows.split([length for _, length in ordered])
        rows = torch.cat([parts[ordered.index(piece)] for piece in deal.pieces])
    return _AllToAll.apply(rows, deal).movedim(0, dim).contiguous()


def _all_to_all(sent: Tensor, rows: list[list[int]], group: Group) -> Tensor:
    width = math.prod(sent.shape[1:])
    out = sent.new_empty(sum(row[group.rank] for row in rows), *sent.shape[1:])
    counts = [count for row in rows for count in row]
    ops.all_to_all(sent.reshape(len(sent), width), out.view(len(out), width), counts, group.name)
    return out


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sent: Tensor, deal: BlockAllToAll) -> Tensor:
        ctx.deal = deal
        return _all_to_all(sent, deal.rows, deal.group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        back = [list(column) for column in zip(*ctx.deal.rows, strict=True)]
        return _all_to_all(grad, back, ctx.deal.group), None
