"""How many tokens go where. The ranks exchange their counts once for a layer."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_layers.kernels import settings
from tp_layers.kernels.backends.pieces import CopyInto
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.kernels.runtime.group import Group

# Tokens are counted in this many parts. Only then is it known how many chunks they are worth.
PARTS = 4


class Placement(NamedTuple):
    """Runs of experts, cut as `torch.chunk` does. Neighbouring ranks may split one run's width."""

    experts: int
    runs: int
    ranks_per_run: int = 1

    @property
    def run_length(self) -> int:
        return ceil_div(self.experts, self.runs)

    def experts_of(self, rank: int) -> range:
        first = rank // self.ranks_per_run * self.run_length
        return range(self.experts)[first : first + self.run_length]

    def by_run(self, values: Tensor, fill: float) -> Tensor:
        """[tokens, experts] -> [tokens, runs, run length]"""
        if missing := self.runs * self.run_length - self.experts:
            values = functional.pad(values, (0, missing), value=fill)
        return values.unflatten(1, (self.runs, self.run_length))

    def by_rank(self, values: Tensor) -> Tensor:
        """[tokens, runs, ...] -> [tokens, ranks, ...]"""
        shape = *values.shape[:2], self.ranks_per_run, *values.shape[2:]
        return values.unsqueeze(2).expand(shape).flatten(1, 2)


class Chunk(NamedTuple):
    """A run of every rank's tokens, which travel in one all-to-all."""

    tokens: int  # of this rank
    rows: list[list[int]]  # [sender][receiver]
    counts: list[int]  # the rows that arrive for each of this rank's experts


class Batches(NamedTuple):
    """Which rows are multiplied together."""

    leaving: Tensor  # [tokens, ranks], boolean
    chunks: list[Chunk]
    # For each of its experts, this rank's own tokens. None: they are part of the one chunk.
    own_counts: list[int] | None


class Routing(NamedTuple):
    group: Group
    placement: Placement
    chosen: Tensor  # [tokens, experts], boolean
    reached: Tensor  # [tokens, ranks], boolean
    can_overlap: bool  # the transport moves data while this rank computes
    from_all: list[list[int]]  # [part][this rank's expert]
    from_self: list[list[int]]  # the same, of its own tokens
    rows: list[list[list[int]]]  # [sender][part][receiver]
    # These three are sums over all ranks.
    tokens: int
    pairs: int  # of a token and an expert
    vetoes: int

    def in_chunks(self, count: int) -> Batches:
        """With 0, this rank's own tokens go the way of all others."""
        group = self.group
        from_all = self.from_all
        from_self = self.from_self
        if group.size == 1:
            return Batches(self.reached, [], _summed(from_self))
        step = len(from_all) // max(1, count)
        length = ceil_div(len(self.chosen), len(from_all))
        chunks = []
        for first in range(0, len(from_all), step):
            parts = slice(first, first + step)
            table = [_summed(of_sender[parts]) for of_sender in self.rows]
            counts = _summed(from_all[parts])
            if count:
                counts = list(map(operator.sub, counts, _summed(from_self[parts])))
                for rank, row in enumerate(table):
                    row[rank] = 0
            tokens = range(len(self.chosen))[first * length : (first + step) * length]
            chunks.append(Chunk(len(tokens), table, counts))
        if not count:
            return Batches(self.reached, chunks, None)
        is_peer = torch.arange(group.size, device=self.chosen.device) != group.rank
        return Batches(self.reached & is_peer, chunks, _summed(from_self))


def forced_chunks(group: Group) -> int | None:
    return group.chunks or settings.chunks()


def count_tokens(group: Group, placement: Placement, chosen: Tensor, veto: bool = False) -> Routing:
    """All ranks call this together, with any numbers of tokens. The host waits for it once.

    Any rank's `veto` reaches all of them.
    """
    reached = placement.by_rank(placement.by_run(chosen, False).any(2))
    parts = forced_chunks(group) or PARTS
    length = ceil_div(len(chosen), parts)
    marks = torch.cat([chosen, reached, chosen.new_ones(len(chosen), 1)], 1)
    marks = functional.pad(marks, (0, 0, 0, parts * length - len(marks)))
    counts = marks.unflatten(0, (parts, length)).sum(1, dtype=torch.int32)
    counts, can_overlap = _gather(group, placement, functional.pad(counts, (0, 1), value=veto))

    sizes = [placement.experts, group.size, 1, 1]
    by_expert, by_rank, tokens, vetoes = counts.long().split(sizes, 2)  # each [senders, parts, n]
    own = placement.experts_of(group.rank)
    arriving = by_expert[:, :, own.start : own.stop]
    sums = tokens.sum(), by_expert.sum(), vetoes.sum()
    totals = _on_host(arriving.sum(0), arriving[group.rank], by_rank, *sums)
    return Routing(group, placement, chosen, reached, can_overlap, *totals)


def _on_host(*totals: Tensor) -> list[Any]:
    """As nested lists, in one copy."""
    numbers = torch.cat([each.flatten() for each in totals]).cpu()
    pieces = numbers.split([each.numel() for each in totals])
    return [flat.view(each.shape).tolist() for flat, each in zip(pieces, totals, strict=True)]


def _summed(rows: list[list[int]]) -> list[int]:
    return list(map(sum, zip(*rows, strict=True)))


def _gather(group: Group, placement: Placement, counts: Tensor) -> tuple[Tensor, bool]:
    if group.size == 1:
        return counts[None], False
    own = counts.view(1, -1)
    whole = own.new_empty(group.size, own.shape[1])

    def work(transport: Transport, call: Call) -> bool:
        call = call._replace(chunks=None)
        transport.start_gather(call, own, None, CopyInto(whole), at_once=True).wait()
        return transport.overlaps

    details = f"{placement.experts} experts in {placement.runs} runs"
    splits = [1] * group.size
    can_overlap = group.run(Op.EXPERT_COUNTS, own, splits, own.shape[1], work, details=details)
    return whole.view(group.size, *counts.shape), can_overlap
