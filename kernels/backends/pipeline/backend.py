"""How `pipeline` cuts a call into rounds, and in what order it computes and sends them."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.backends.pieces import (
    Consumer,
    Producer,
    copying_from,
    multiplying_from,
    multiplying_into,
    rows_like,
)
from tp_layers.kernels.backends.pipeline.moves import (
    UNLIMITED,
    Gather,
    PackedGather,
    PackedReduction,
    Reduction,
    Slots,
)
from tp_layers.kernels.backends.pipeline.routes import plan_steps
from tp_layers.kernels.backends.pipeline.scratch import Scratch
from tp_layers.kernels.backends.transport import AsyncTransport
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import ALL_REDUCING_MATMULS, GATHERING_MATMULS, Call, Op
from tp_layers.kernels.comm.collectives import Pending
from tp_layers.kernels.comm.rounds import Round, ceil_div, plan_rounds
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight


class _Sizes(NamedTuple):
    thin_rows: int  # shards below this are multiplied as one matrix
    chunk_rows: int  # a GEMM needs this many rows to run at full speed
    cut_bytes: int  # a smaller shard loses more by further messages than they can hide
    pieces: int  # from all peers together: enough that the last one's time matters little
    depth: int  # the steps of a gather that are in flight at once


_SOCKETS = _Sizes(thin_rows=32, chunk_rows=96, cut_bytes=1 << 20, pieces=4, depth=UNLIMITED)
# With one hardware queue, a second step would hold back all later kernels until the first ends.
_ACCELERATOR = _Sizes(thin_rows=128, chunk_rows=1024, cut_bytes=8 << 20, pieces=4, depth=1)
_SMALLEST_GATHER_BYTES = 256 << 10  # of a shard


class PipelineBackend(AsyncTransport):
    name = "pipeline"
    trusted = True
    compresses = True

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        self._sizes = _SOCKETS if device.type == "cpu" else _ACCELERATOR
        self._scratch = Scratch(device, self.workspace_bytes)
        self._steps = plan_steps(wire.hosts, wire.rank)
        self._slots = Slots(self._steps, wire.rank, wire.size)

    def why_declined(self, call: Call) -> str | None:
        if self.device.type != "cpu" and dist.get_backend(self.wire.group) == "gloo":
            return "gloo sends point to point from the CPU's memory only"
        return None

    def suits(self, call: Call) -> bool:
        if call.chunks is not None:
            return True
        if self.device.type != "cpu":  # `plain` needs far fewer launches
            return False
        # gloo's reduce-scatter sends every byte twice. Its other two collectives waste none, and
        # need fewer switches between threads, which on a fast link is all that there is to save.
        op = call.parts[0].op
        if op in (*GATHERING_MATMULS, Op.ALL_GATHER):
            return max(call.splits) * call.row_bytes >= _SMALLEST_GATHER_BYTES
        return op not in (*ALL_REDUCING_MATMULS, Op.ALL_REDUCE)

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        return sorted({1, self._chunks(call), 2 * self._chunks(call)})

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        if call.compress:

            def unpack(piece: Tensor, start: int) -> None:
                consume(codec.unpack(piece, shard.new_empty(len(piece), call.width)), start)

            self.gather(self._on_the_wire(call), codec.pack(shard), unpack)
            return
        rank, shard = self.wire.rank, shard.contiguous()
        rounds, buffers = self._plan(call, self.wire.size, self.wire.size, self.workspace_bytes)
        ring, buffers = len(buffers), buffers.flatten(1, 2)
        if self._is_thin(call, rounds):
            consume(self._gather_whole(call, shard, buffers[0, : sum(call.splits)], None), 0)
            return

        def place(index: int, owner: int) -> Tensor:
            span = rounds[index][owner]
            return span.in_shard(shard) if owner == rank else span.in_buffer(buffers[index % ring])

        def consume_own(some: Sequence[Round]) -> None:
            if rows := sum(spans[rank].rows for spans in some):
                consume(shard.narrow(0, some[0][rank].shard_start, rows), some[0][rank].start)

        arrivals = Gather(self.wire, call.op, self._steps, rounds, place, self._sizes.depth, ring)
        # Own rows go first, in one GEMM, unless the call wants all ranks' rows cut alike.
        for some in ([spans] for spans in rounds[:ring]) if call.by_rank else [rounds[:ring]]:
            consume_own(some)
        for index in range(ring, ring + len(rounds)):
            arrivals.finish_round(consume)
            consume_own(rounds[index : index + 1])

    def column_forward(
        self, call: Call, shard: Tensor, weight: Weight, bias: Tensor | None, keep: bool
    ) -> list[Tensor]:
        if not keep or max(call.splits) < self._sizes.thin_rows:
            return super().column_forward(call, shard, weight, bias, keep)
        whole = shard.new_empty(sum(call.splits), call.width)
        out = shard.new_empty(len(whole), weight.matrix.shape[1])
        return [out, self._gather_whole(call, shard, whole, multiplying_into(out, weight, bias))]

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        self._reduce(call, produce, out, bias, share=False)

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        self._reduce(call, produce, out, bias, share=True)

    def matmul_reduce(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, meanwhile: Callable[[], None]
    ) -> None:
        share = call.op != Op.MATMUL_REDUCE_SCATTER
        self._reduce(call, multiplying_from(input, weight), out, None, share, meanwhile)

    def _gather_whole(
        self, call: Call, shard: Tensor, whole: Tensor, consume: Consumer | None
    ) -> Tensor:
        """The peers' rows arrive straight in `whole`."""
        rounds = plan_rounds(call.splits, 1 if consume is None else self._chunks(call), UNLIMITED)
        arrivals = self._start_into(call, rounds, whole, shard, self._sizes.depth)
        if consume is not None and len(shard):
            start = rounds[0][self.wire.rank].start
            consume(rows_like(whole, shard, start), start)
        arrivals.finish(consume)
        return whole

    def _start_gather(self, call: Call, shard: Tensor) -> Pending:
        if self.device.type != "cpu":  # one launch, where the steps would fill the hardware queue
            return super()._start_gather(call, shard)
        whole = shard.new_empty(sum(call.splits), call.width)
        arrivals = self._start_into(call, plan_rounds(call.splits, 1, UNLIMITED), whole, shard)

        def wait() -> Tensor:
            arrivals.finish()
            return whole

        return wait

    def _start_into(
        self,
        call: Call,
        rounds: Sequence[Round],
        whole: Tensor,
        shard: Tensor | None,  # None: this rank's rows are in `whole` already
        depth: int = UNLIMITED,
        travels: Tensor | None = None,  # from `_travelling`, if several gathers share it
    ) -> Gather:
        travels = _travelling(call, whole) if travels is None else travels

        def place(index: int, owner: int) -> Tensor:
            return rounds[index][owner].in_whole(travels)

        first, last = rounds[0][self.wire.rank], rounds[-1][self.wire.rank]
        own = slice(first.start, last.start + last.rows)
        route = self.wire, call.op, self._steps, rounds, place, depth
        if not call.compress:
            if shard is not None:
                whole[own].copy_(shard)
            return Gather(*route)
        codec.pack(whole[own] if shard is None else shard, travels[own])
        arrivals = PackedGather(whole, *route)
        codec.unpack(travels[own], whole[own])  # so that all ranks see the same
        return arrivals

    def _reduce(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None,
        share: bool,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """The peers' terms go first, and this rank's own are computed while those travel.

        With `share`, each finished sum then goes to all peers, behind the rounds that follow.
        """
        # Only what is still in flight can hide behind `meanwhile`, so then all rounds may be.
        room = self.workspace_bytes if meanwhile is None or share else UNLIMITED << 20
        sent = self._on_the_wire(call) if call.compress else call
        rounds, buffers = self._plan(sent, self._slots.count, 2 * self.wire.size, room)
        start: Any = functools.partial(PackedReduction, out) if call.compress else Reduction
        # Sums must finish early if their second journey is to be hidden too.
        ring = min(2, len(buffers)) if share else len(buffers)
        if self._is_thin(call, rounds):
            produce(whole := out.new_empty(sum(call.splits), call.width), 0)
            produce = copying_from(whole)
        in_flight: deque[tuple[Reduction, Round]] = deque()
        shared: list[Gather] = []
        sums = _travelling(call, out) if share else None

        def finish_oldest() -> None:
            reduction, spans = in_flight.popleft()
            reduction.add_own_term()
            own = reduction.own
            reduction.finish(own.in_whole(out) if share else own.in_shard(out), bias)
            if share:
                shared.append(self._start_into(call, [spans], out, None, travels=sums))

        for index, spans in enumerate(rounds):
            if len(in_flight) == ring:
                finish_oldest()
            route = self.wire, call.op, self._steps, self._slots
            in_flight.append((start(*route, spans, buffers[index % ring], produce), spans))
        if share:
            while in_flight:
                finish_oldest()
        for reduction, _ in in_flight:
            reduction.add_own_term()
        if meanwhile is not None:
            meanwhile()
        for reduction, _ in in_flight:
            reduction.finish(reduction.own.in_shard(out), bias)
        for arrivals in shared:
            arrivals.finish()

    def _plan(
        self, call: Call, slots: int, usual_slots: int, room: int
    ) -> tuple[tuple[Round, ...], Tensor]:
        """The rounds, and [rounds in flight, slots, rows, width] to hold them in `room` bytes.

        A relay may need more `slots` than its peers, so the sizes follow from `usual_slots`.
        """
        room_in_rows = room // (usual_slots * call.row_bytes)
        rounds = plan_rounds(call.splits, self._chunks(call), max(1, room_in_rows // 2))
        rows = max(span.rows for span in rounds[0])
        ring = min(len(rounds), max(2, room_in_rows // max(rows, 1)))
        return rounds, self._scratch.take((ring, slots, rows, call.width), call.dtype)

    def _on_the_wire(self, call: Call) -> Call:
        """In as many chunks as the exact call: a link that wants compression is slow."""
        return codec.on_the_wire(call)._replace(chunks=self._chunks(call))

    def _chunks(self, call: Call) -> int:
        sizes, longest = self._sizes, max(call.splits)
        pieces = ceil_div(sizes.pieces, self.wire.size - 1)
        if longest * call.row_bytes < sizes.cut_bytes:
            pieces = 1
        return call.chunks or max(1, min(pieces, longest // sizes.chunk_rows))

    def _is_thin(self, call: Call, rounds: Sequence[Round]) -> bool:
        return len(rounds) == 1 and max(call.splits) < self._sizes.thin_rows and not call.by_rank


def _travelling(call: Call, whole: Tensor) -> Tensor:
    """Where the rows of `whole` leave from and arrive."""
    return codec.new_packed(whole, len(whole)) if call.compress else whole
