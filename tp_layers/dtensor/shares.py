"""Which indices of a dimension each rank stores, and which it computes with.

A DTensor stores runs as `torch.chunk` cuts them, so checkpoints do not depend on the rank count.
A rank may need others: its part of each block of a fused weight, whole heads where they do not
divide, or a key head that another rank needs too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels.comm.rounds import ceil_div, split_sizes

Span = tuple[int, int]  # a start and a length
Shares = tuple[tuple[Span, ...], ...]  # each rank's spans, in ascending order


class Cut(NamedTuple):
    """A parameter that is applied to this rank's heads or features.

    Without a `dim`, every rank uses all of it, and its gradient is summed.
    """

    dim: int | None = None
    shares: Shares = ()


def chunk(total: int, rank: int, size: int) -> Span:
    """As DTensor cuts."""
    longest = ceil_div(total, size)
    start = min(total, rank * longest)
    return start, min(longest, total - start)


def tensor_split(total: int, rank: int, size: int) -> Span:
    """As the kernels cut: lengths differ by one at most."""
    lengths = split_sizes(total, size)
    return sum(lengths[:rank]), lengths[rank]


def of_blocks(
    blocks: Sequence[int], ranks: int, cut: Callable[[int, int, int], Span] = chunk
) -> Shares:
    """Each rank's part of each block."""

    def span(index: int, rank: int) -> Span:
        start, length = cut(blocks[index], rank, ranks)
        return sum(blocks[:index]) + start, length

    indices = range(len(blocks))
    return tuple(tuple(span(index, rank) for index in indices) for rank in range(ranks))


def spans_of(mask: Tensor) -> tuple[Span, ...]:
    """The runs of True in a vector."""
    edges = torch.nn.functional.pad(mask.int(), (1, 1)).diff().nonzero().view(-1, 2)
    return tuple((start, stop - start) for start, stop in edges.tolist())


def width(spans: Sequence[Span]) -> int:
    return sum(length for _, length in spans)


def take(x: Tensor, dim: int, spans: Sequence[Span]) -> Tensor:
    return torch.cat([x.narrow(dim, start, length) for start, length in spans], dim)
