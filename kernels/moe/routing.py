"""How many tokens go where. The ranks exchange their counts once for a layer."""

from typing import NamedTuple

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
_PARTS = 4


class _Rows(NamedTuple):
    """Of one expert, on average. Every further GEMM reads the expert's weights again."""

    to_overlap: int  # with fewer, its own and its peers' tokens are multiplied together
    in_a_chunk: int


_ON_CPU = _Rows(to_overlap=16, in_a_chunk=128)
_ON_ACCELERATOR = _Rows(to_overlap=256, in_a_chunk=512)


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


class Routing(NamedTuple):
    group: Group
    placement: Placement
    chosen: Tensor  # [tokens, experts], boolean
    leaving: Tensor  # [tokens, ranks], boolean
    chunks: list[Chunk]
    # For each of its experts, this rank's own tokens. None: they are part of the one chunk.
    own_counts: list[int] | None
    can_overlap: bool  # the transport moves data while this rank computes
    is_vetoed: bool


def count_tokens(group: Group, placement: Placement, chosen: Tensor, veto: bool = False) -> Routing:
    """All ranks call this together, with any numbers of tokens. The host waits for it once.

    Any rank's `veto` reaches all of them.
    """
    own = placement.experts_of(group.rank)
    reached = placement.by_run(chosen, False).any(2)
    leaving = placement.by_rank(reached)
    if group.size == 1:
        return Routing(group, placement, chosen, leaving, [], _read(chosen.sum(0)), False, veto)

    forced = group.chunks or settings.chunks()
    parts = forced or _PARTS
    length = ceil_div(len(chosen), parts)
    marks = torch.cat([chosen, leaving], 1)
    marks = functional.pad(marks, (0, 0, 0, parts * length - len(marks)))
    counts = marks.unflatten(0, (parts, length)).sum(1, dtype=torch.int32)
    counts, can_overlap = _gather(group, placement, functional.pad(counts, (0, 1), value=veto))

    # counts is [senders, parts, experts + receivers + 1]. The host reads only what it needs.
    by_expert, by_rank, vetoes = counts.split([placement.experts, group.size, 1], 2)
    arriving = by_expert[:, :, own.start : own.stop].long()
    needed = [arriving.sum(0), arriving[group.rank], by_rank.long(), by_expert.sum(), vetoes.sum()]
    numbers = torch.tensor(_read(torch.cat([each.flatten() for each in needed])), device="cpu")
    from_all, from_self, rows, pairs, vetoes = (
        flat.view(each.shape)
        for flat, each in zip(numbers.split([n.numel() for n in needed]), needed, strict=True)
    )

    count = _chunk_count(group, int(pairs) // placement.experts, chosen.is_cpu)
    count = (forced or count) if can_overlap else 0
    own_counts = None
    if count:
        own_counts = from_self.sum(0).tolist()
        from_all = from_all - from_self
        rows.diagonal(dim1=0, dim2=2).zero_()
        leaving = leaving & (torch.arange(group.size, device=chosen.device) != group.rank)
    step = parts // max(1, count)
    chunks = [
        Chunk(
            len(range(len(chosen))[first * length : (first + step) * length]),
            rows[:, first : first + step].sum(1).tolist(),
            from_all[first : first + step].sum(0).tolist(),
        )
        for first in range(0, parts, step)
    ]
    return Routing(group, placement, chosen, leaving, chunks, own_counts, can_overlap, bool(vetoes))


def _chunk_count(group: Group, rows_per_expert: int, on_cpu: bool) -> int:
    """0: too few to overlap."""
    rows = _ON_CPU if on_cpu else _ON_ACCELERATOR
    if rows_per_expert < rows.to_overlap:
        return 0
    arriving = rows_per_expert * (group.size - 1) // group.size
    return next((count for count in (4, 2) if arriving >= count * rows.in_a_chunk), 1)


def _gather(group: Group, placement: Placement, counts: Tensor) -> tuple[Tensor, bool]:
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


def _read(counts: Tensor) -> list[int]:
    return counts.tolist()
