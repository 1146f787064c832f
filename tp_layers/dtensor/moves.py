"""Differentiable moves for DTensor's shards.

DTensor cuts as `torch.chunk` does and the kernels as `torch.tensor_split` does. The two agree
when the size divides, so an uneven dimension is padded for the move.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers import collectives
from tp_layers.dtensor.shares import Shares, Span, chunk, take, width
from tp_layers.kernels import ops
from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.kernels.runtime.group import Group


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
    """An all-to-all from DTensor's shard of a weight to what each rank computes with.

    On two ranks, DTensor puts all of [gate; up]'s gate on the first, but each rank computes with
    half of the gate and half of up. Storing it that way would make checkpoints depend on the
    rank count, so the rows are exchanged in every forward pass instead.
    """

    pieces: list[Span]  # what this rank sends, in order
    rows: list[list[int]]  # [sender][receiver]
    group: Group
    is_partition: bool  # each row goes to one rank. Otherwise its gradient is summed over them
    is_gather: bool  # each row goes to every rank

    @classmethod
    def of(cls, shares: Shares, total: int, group: Group) -> "BlockAllToAll | None":
        """None if every rank already holds what it needs."""
        ranks = range(group.size)

        def overlaps(source: int, target: int) -> list[Span]:
            first, held = chunk(total, source, group.size)
            found = []
            for start, length in shares[target]:
                low = max(start - first, 0)
                high = min(start - first + length, held)
                found += [(low, high - low)] if low < high else []
            return found

        rows = [[width(overlaps(source, target)) for target in ranks] for source in ranks]
        needed = sum(map(width, shares))
        if sum(rows[rank][rank] for rank in ranks) == needed == total:
            return None
        pieces = [piece for target in ranks for piece in overlaps(group.rank, target)]
        return cls(pieces, rows, group, needed == total, needed == total * group.size)

    @property
    def received(self) -> int:
        return sum(row[self.group.rank] for row in self.rows)


def dealt(shard: Tensor, dim: int, deal: BlockAllToAll | None) -> Tensor:
    if deal is None:
        return shard
    rows = shard.movedim(dim, 0)
    ordered = sorted(deal.pieces)
    if deal.pieces and not deal.is_partition:
        rows = take(rows, 0, deal.pieces)
    elif ordered != deal.pieces:
        parts = rows.split([length for _, length in ordered])
        rows = torch.cat([parts[ordered.index(piece)] for piece in deal.pieces])
    return _AllToAll.apply(rows, deal).movedim(0, dim).contiguous()


def _all_to_all(sent: Tensor, rows: list[list[int]], group: Group) -> Tensor:
    inner = math.prod(sent.shape[1:])
    out = sent.new_empty(sum(row[group.rank] for row in rows), *sent.shape[1:])
    counts = [count for row in rows for count in row]
    ops.all_to_all(sent.reshape(len(sent), inner), out.view(len(out), inner), counts, group.name)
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
