"""Transfers that are started now and waited for later, all within one call of a communicator.

A pass of the LSTM is one call, so the agreement check, the timeouts and the handling of failures
cover all that it sends. Every rank starts the same transfers in the same order, and may wait for
them in any. What a transfer reads must not change until it has been waited for.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels import settings
from tp_layers.kernels.backends.pieces import Consumer, Producer, visit
from tp_layers.kernels.backends.pipeline.backend import PipelineBackend
from tp_layers.kernels.backends.plain import PlainBackend
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.capture import is_capturing
from tp_layers.kernels.comm.sockets import Sockets, sockets_of
from tp_layers.kernels.compute.reduce import sum_parts
from tp_layers.kernels.runtime.group import Group

_Result = TypeVar("_Result")
Wait = Callable[[], None]
Table = Sequence[Sequence[int]]  # [sender][receiver]: the rows that travel between them


def finished() -> None:
    """The `Wait` of a transfer that is over already."""


class Exchange:
    """On a transport's own moves, which are over when they return, as in shared memory."""

    overlaps = False  # transfers go on while this rank computes
    in_one_piece = False  # unless a call is `by_rank`, a callback gets all ranks' rows at once

    def __init__(self, backend: Transport) -> None:
        self._backend, self.wire = backend, backend.wire

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> Wait:
        self._able(call).gather(call, shard, consume)
        return finished

    def reduce_scatter(self, call: Call, produce: Producer, out: Tensor) -> Wait:
        self._able(call).reduce_scatter(call, produce, out, None)
        return finished

    def all_to_all(self, rows: Table, sent: Tensor, out: Tensor) -> Wait:
        """`sent` holds the receivers' rows in turn, and `out` gets the senders' in turn.

        Here every rank offers all of its rows, and the others read theirs.
        """
        rank, splits = self.wire.rank, tuple(map(sum, rows))
        firsts = [at + sum(row[:rank]) for at, row in zip(_starts(splits), rows, strict=True)]
        places = out.split([row[rank] for row in rows])

        def consume(piece: Tensor, start: int) -> None:
            for first, place in zip(firsts, places, strict=True):
                low, high = max(first, start), min(first + len(place), start + len(piece))
                if low < high:
                    place[low - first : high - first] = piece[low - start : high - start]

        return self.gather(Call(Op.ALL_GATHER, sent.dtype, splits, sent.shape[1]), sent, consume)

    def _able(self, call: Call) -> Transport:
        if self._backend.why_declined(call):
            return ReferenceBackend(self.wire, self._backend.device)
        return self._backend


class Collectives(Exchange):
    """On the group's own collectives: one launch each, routed by NCCL or HCCL."""

    overlaps = in_one_piece = True

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> Wait:
        whole = shard.new_empty(sum(call.splits), call.width)
        arrived = collectives.all_gather(self.wire, call, shard, whole)
        return lambda: visit(call, arrived(), consume)

    def reduce_scatter(self, call: Call, produce: Producer, out: Tensor) -> Wait:
        visit(call, terms := out.new_empty(sum(call.splits), call.width), produce)
        summed = collectives.reduce_scatter(self.wire, call, terms, out)

        def wait() -> None:
            summed()

        return wait

    def all_to_all(self, rows: Table, sent: Tensor, out: Tensor) -> Wait:
        wire = self.wire
        arriving, leaving = [row[wire.rank] for row in rows], list(rows[wire.rank])
        work = dist.all_to_all_single(out, sent, arriving, leaving, wire.group, async_op=True)
        return wire.track("all_to_all", work, (out, sent), polled=True).wait


class Messages(Exchange):
    """From each rank straight to each other. Own rows are handled while the others travel."""

    overlaps = True

    def __init__(self, backend: Transport, sockets: Sockets | None = None) -> None:
        super().__init__(backend)
        self._post = (sockets or self.wire).post

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> Wait:
        wire, starts, shard = self.wire, _starts(call.splits), shard.contiguous()
        arrivals = [(peer, shard.new_empty(call.splits[peer], call.width)) for peer in wire.peers]
        transfer = self._post(call.op, [(peer, shard) for peer in wire.peers], arrivals)

        def wait() -> None:
            consume(shard, starts[wire.rank])
            transfer.wait()
            for peer, piece in arrivals:
                consume(piece, starts[peer])

        return wait

    def reduce_scatter(self, call: Call, produce: Producer, out: Tensor) -> Wait:
        wire, starts = self.wire, _starts(call.splits)
        terms = [(peer, out.new_empty(call.splits[peer], call.width)) for peer in wire.peers]
        for peer, term in terms:
            produce(term, starts[peer])
        arrivals = [(peer, out.new_empty(out.shape)) for peer in wire.peers]
        transfer = self._post(call.op, terms, arrivals)
        produce(out, starts[wire.rank])

        def wait() -> None:
            transfer.wait()
            if out.numel():
                sum_parts(out, [out, *(term for _, term in arrivals)], None)

        return wait

    def all_to_all(self, rows: Table, sent: Tensor, out: Tensor) -> Wait:
        wire = self.wire
        leaving = sent.split(list(rows[wire.rank]))
        arriving = out.split([row[wire.rank] for row in rows])
        sends, receives = (
            [(peer, way[peer]) for peer in wire.peers] for way in (leaving, arriving)
        )
        transfer = self._post("all_to_all", sends, receives)
        arriving[wire.rank].copy_(leaving[wire.rank])
        return transfer.wait


def exchanging(
    group: Group,
    op: Op,
    like: Tensor,
    splits: Sequence[int],
    width: int,
    details: str,
    work: Callable[[Exchange], _Result],
) -> _Result:
    """Makes one call, as `Group.run` does. The ranks must agree on `details` too."""

    def on_backend(backend: Transport, call: Call) -> _Result:
        backend.compare(op, described := f"{call} for {details}")
        if settings.check() and group.size > 1 and not is_capturing(like.device):
            backend.wire.compare(op, described)
        # Between CPUs, `plain` takes small calls by rule because gloo's messages are slow to start.
        by_rule = like.is_cpu and not (group.backend or settings.backend())
        if isinstance(backend, PlainBackend) and not by_rule:
            return work(Collectives(backend))
        if not isinstance(backend, PlainBackend | PipelineBackend):
            return work(Exchange(backend))
        if not like.is_cpu or not (sockets := sockets_of(backend.wire, op)):
            return work(Messages(backend))
        sockets.compare(op, described)
        try:
            return work(Messages(backend, sockets))
        except BaseException:
            sockets.close()
            raise

    return group.run(op, like, splits, width, on_backend)


def _starts(splits: Sequence[int]) -> list[int]:
    return [0, *accumulate(splits[:-1])]
