"""How rows split over ranks, and each rank's rows over the rounds of a call."""

import functools
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor


def split_sizes(total: int, parts: int) -> list[int]:
    """The sizes that `torch.tensor_split` gives. No branches, so `total` may be symbolic."""
    return [(total + parts - 1 - index) // parts for index in range(parts)]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Span(NamedTuple):
    """The rows of one rank that travel in one round."""

    rows: int
    start: int  # in the whole matrix
    shard_start: int  # in that rank's shard
    offset: int  # in a buffer that holds the round, rank after rank

    def in_shard(self, shard: Tensor) -> Tensor:
        return shard[self.shard_start : self.shard_start + self.rows]

    def in_whole(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.start + self.rows]

    def in_buffer(self, buffer: Tensor) -> Tensor:
        return buffer[self.offset : self.offset + self.rows]


Round = tuple[Span, ...]  # one for each rank


@functools.lru_cache(maxsize=256)
def plan_rounds(splits: tuple[int, ...], wanted: int, most_rows: int) -> tuple[Round, ...]:
    """At least one round; `wanted` of them, or more if a span would exceed `most_rows`."""
    longest = max(splits)
    count = max(1, min(wanted, longest), ceil_div(longest, most_rows))
    firsts = [0, *accumulate(splits)]
    done = [0] * len(splits)
    rounds = []
    for sizes in zip(*(split_sizes(rows, count) for rows in splits), strict=True):
        offsets = [0, *accumulate(sizes)]
        rounds.append(
            tuple(Span(n, firsts[r] + done[r], done[r], offsets[r]) for r, n in enumerate(sizes))
        )
        done = [before + rows for before, rows in zip(done, sizes, strict=True)]
    return tuple(rounds)
