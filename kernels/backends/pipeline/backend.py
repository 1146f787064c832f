"""How `pipeline` cuts a call into rounds, and in what order it computes and sends them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.backends.pieces import (
    Consumer,
    CopyInto,
    Producer,
    copying_from,
    in_turn,
    memory_for,
    rows_like,
    shifted,
)
from tp_layers.kernels.backends.pipeline.in_flight import UNLIMITED, Gather, Reduction, Slots
from tp_layers.kernels.backends.pipeline.routes import plan_steps
from tp_layers.kernels.backends.pipeline.scratch import Scratch
from tp_layers.kernels.backends.schedules import gather_in_one_collective
from tp_layers.kernels.backends.transport import Lockstep, Table, Transport, Turns
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import ALL_REDUCING_MATMULS, EXPERT_OPS, Call, Op
from tp_layers.kernels.comm.p2p import Messages
from tp_layers.kernels.comm.pending import Pending, all_of
from tp_layers.kernels.comm.rounds import Round, ceil_div, plan_rounds, split_sizes
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.reduce import sum_terms

_ALL_REDUCES = (*ALL_REDUCING_MATMULS, Op.ALL_REDUCE)
# On a slow link so many bytes take as long as a transfer's Python, so hiding fewer does not pay.
_LOCKSTEP_BYTES = 16 << 10


class _Sizes(NamedTuple):
    thin_rows: int  # shards below this are multiplied as one matrix
    chunk_rows: int  # a GEMM needs this many rows to run at full speed
    cut_bytes: int  # a smaller shard loses more by further messages than they can hide
    pieces: int  # from all peers together: enough that the last one's time matters little
    depth: int  # the steps of a gather that are in flight at once


_SOCKETS = _Sizes(thin_rows=32, chunk_rows=96, cut_bytes=1 << 20, pieces=4, depth=UNLIMITED)
# With one hardware queue, a second step would hold back all later kernels until the first ends.
_ACCELERATOR = _Sizes(thin_rows=128, chunk_rows=1024, cut_bytes=8 << 20, pieces=4, depth=1)


class PipelineBackend(Transport):
    name = "pipeline"
    trusted = True
    compresses = True
    checks_call_agreement = True
    overlaps = True

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        self._on_cpu = device.type == "cpu"
        self._sizes = _SOCKETS if self._on_cpu else _ACCELERATOR
        self._scratch = Scratch(device, self.workspace_bytes)
        self._steps = plan_steps(wire.hosts, wire.rank)
        self._slots = Slots(self._steps, wire.rank, wire.size)
        if self._on_cpu:
            wire.open_sockets()

    def why_declined(self, call: Call) -> str | None:
        if not self._on_cpu and dist.get_backend(self.wire.group) == "gloo":
            return "gloo sends point to point from the CPU's memory only"
        return None

    def is_preferred(self, call: Call) -> bool:
        if call.chunks is not None and call.op not in (Op.EXPERT_COUNTS, *EXPERT_OPS):
            return True
        if not self._on_cpu:  # `plain` needs far fewer launches
            return False
        # gloo's all-reduce wastes no bytes, and its second half needs no help from this thread.
        return self.wire.size == 2 or call.parts[0].op not in _ALL_REDUCES

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        # Even one trial would make NCCL hold GiBs for point-to-point channels until the job ends.
        # A compressed reduction needs those on any backend.
        if not self._on_cpu and not call.compress:
            return ()
        return sorted({1, self._chunks(call), 2 * self._chunks(call)})

    def restart(self) -> None:
        self._scratch.release_all()

    def in_lockstep(self, turns: Turns, work: Callable[[Lockstep], None]) -> bool:
        wire = self.wire
        if turns.slot_bytes > _LOCKSTEP_BYTES * wire.size:
            return False
        slots = torch.empty(wire.size, 2, turns.slot_bytes, dtype=torch.uint8, device="cpu")

        def messages(each: Tensor) -> tuple[Messages, Messages]:
            sends = [(peer, each[wire.rank, turns.span(wire.rank, peer)]) for peer in wire.peers]
            return sends, [(peer, each[peer, turns.span(peer, wire.rank)]) for peer in wire.peers]

        both = [messages(each) for each in slots.unbind(1)]

        def wait(taken: int) -> None:
            wire.post(turns.op, *both[(taken - 1) % 2]).wait()

        work(Lockstep(slots, wire.rank, wait))
        return True

    def start_gather(
        self,
        call: Call,
        shard: Tensor,
        on_piece: Consumer | None = None,
        on_whole: Consumer | None = None,
        at_once: bool = False,
    ) -> Pending[None]:
        if self._is_thin(call):
            on_whole = in_turn(on_piece, on_whole)
            on_piece = None
        elif on_whole is None or not (isinstance(on_whole, CopyInto) or self._can_hold(call)):
            return self._start_streaming(call, shard, in_turn(on_piece, on_whole))
        if on_piece is None and not self._on_cpu:  # the steps would fill the hardware queue
            return gather_in_one_collective(self.wire, call, shard, None, on_whole, at_once)
        whole = memory_for(on_whole, call, shard)
        arriving = self._start_into(call, shard, whole, on_piece)
        return arriving.then(lambda _: on_whole(whole, 0))

    def start_reduce_scatter(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        """The peers' terms go first, and this rank's own are computed while those travel."""
        if self._is_thin(call):
            terms = out.new_empty(sum(call.splits), call.width)
            produce(terms, 0)
            produce = copying_from(terms)
        # Only what is still in flight can hide behind the caller's work, so then all rounds may be.
        room = UNLIMITED if not at_once and self._can_hold(call) else self.workspace_bytes
        rounds, buffers = self._lease(call, self._slots.count, 2 * self.wire.size, room)
        in_flight: deque[Reduction] = deque()
        for index, spans in enumerate(rounds):
            if len(in_flight) == len(buffers):
                in_flight[0].add_own_term()
                in_flight.popleft().finish(out, bias)
            buffer = buffers[index % len(buffers)]
            in_flight.append(
                Reduction(self.wire, call, self._steps, self._slots, spans, buffer, produce)
            )
        for reduction in in_flight:
            reduction.add_own_term()

        def finish() -> None:
            for reduction in in_flight:
                reduction.finish(out, bias)
            self._scratch.release(buffers)

        return Pending(finish)

    def start_all_reduce(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        """In two shots, a chunk's sums leave for all peers when the next chunk's first terms do."""
        size = self.wire.size
        start_chunk = self._start_two_shot_all_reduce
        if size == 2 and size * out.nbytes <= self.workspace_bytes:
            start_chunk = self._start_one_shot_all_reduce
        sums = []
        start = 0
        for rows in split_sizes(len(out), self._chunks(call)):
            chunk = call._replace(splits=tuple(split_sizes(rows, size)), chunks=1)
            total = out[start : start + rows]
            sums.append(start_chunk(chunk, shifted(produce, start), total, bias, at_once))
            start += rows
        return all_of(sums)

    def _start_one_shot_all_reduce(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None, at_once: bool
    ) -> Pending[None]:
        """All ranks gather all terms, and add them in the same order. Two send no more for that."""
        terms = self._scratch.lease((self.wire.size, *out.shape), call.dtype)
        own = terms[self.wire.rank]
        produce(own, 0)

        def finish(_: None) -> None:
            sum_terms(out, terms, bias)
            self._scratch.release(terms)

        gather = call._replace(splits=(len(out),) * self.wire.size)
        return self._start_into(gather, own, terms.flatten(0, 1), None).then(finish)

    def _start_exact_all_to_all(
        self, call: Call, rows: Table, sent: Tensor, out: Tensor, at_once: bool
    ) -> Pending[object]:
        """From each rank straight to each other: no two want the same rows."""
        rank = self.wire.rank
        leaving = sent.split(list(rows[rank]))
        arriving = out.split([row[rank] for row in rows])
        sends = [(peer, leaving[peer]) for peer in self.wire.peers]
        receives = [(peer, arriving[peer]) for peer in self.wire.peers]
        moving = self.wire.post(call.op, sends, receives)
        arriving[rank].copy_(leaving[rank])
        return moving

    def _start_streaming(self, call: Call, shard: Tensor, consume: Consumer) -> Pending[None]:
        """The peers' rows pass through the workspace."""
        rank = self.wire.rank
        peers = len(self.wire.peers)
        rounds, buffers = self._lease(call, peers, peers, self.workspace_bytes)
        sent = codec.pack(shard) if call.compress else shard.contiguous()

        def place(index: int, owner: int) -> Tensor:
            span = rounds[index][owner]
            if owner == rank:
                return span.in_shard(sent)
            return buffers[index % len(buffers), owner - (owner > rank), : span.rows]

        def unpack(piece: Tensor, start: int) -> None:
            consume(codec.unpack(piece, shard.new_empty(len(piece), call.width)), start)

        on_piece = unpack if call.compress else consume
        arriving = self._start_rounds(call, rounds, len(buffers), sent, place, on_piece)
        return arriving.then(lambda _: self._scratch.release(buffers))

    def _start_into(
        self, call: Call, shard: Tensor, whole: Tensor, consume: Consumer | None
    ) -> Pending[None]:
        """The peers' rows arrive straight in `whole`, or packed beside it."""
        rounds = plan_rounds(call.splits, 1 if consume is None else self._chunks(call), UNLIMITED)
        travels = codec.new_packed(whole, len(whole)) if call.compress else whole
        own = travels.narrow(0, rounds[0][self.wire.rank].start, len(shard))
        if call.compress:
            codec.pack(shard, own)
        else:
            own.copy_(shard)

        def place(index: int, owner: int) -> Tensor:
            return rounds[index][owner].in_whole(travels)

        def unpack(piece: Tensor, start: int) -> None:
            # This rank's own rows are rounded too, so that all ranks see the same.
            values = codec.unpack(piece, rows_like(whole, piece, start))
            if consume is not None:
                consume(values, start)

        on_piece = unpack if call.compress else consume
        return self._start_rounds(call, rounds, len(rounds), own, place, on_piece)

    def _start_rounds(
        self,
        call: Call,
        rounds: Sequence[Round],
        ring: int,
        own: Tensor,
        place: Callable[[int, int], Tensor],
        consume: Consumer | None,
    ) -> Pending[None]:
        rank = self.wire.rank
        gather = Gather(self.wire, call.op, self._steps, rounds, place, self._sizes.depth, ring)

        def consume_own(some: Sequence[Round]) -> None:
            rows = sum(spans[rank].rows for spans in some)
            if rows and consume is not None:
                consume(own.narrow(0, some[0][rank].shard_start, rows), some[0][rank].start)

        def finish() -> None:
            # Own rows go first, in one GEMM, unless the call wants all ranks' rows cut alike.
            for some in ([spans] for spans in rounds[:ring]) if call.by_rank else [rounds[:ring]]:
                consume_own(some)
            for index in range(ring, ring + len(rounds)):
                gather.finish_round(consume)
                consume_own(rounds[index : index + 1])

        return Pending(finish) if gather.is_posted else self.wire.deferred(finish)

    def _lease(
        self, call: Call, slots: int, usual_slots: int, room: int
    ) -> tuple[tuple[Round, ...], Tensor]:
        """The rounds, and [rounds in flight, slots, rows, width] to hold them in `room` bytes.

        A relay may need more `slots` than its peers, so the sizes follow from `usual_slots`.
        """
        sent = codec.on_the_wire(call) if call.compress else call
        room_in_rows = room // (usual_slots * sent.row_bytes)
        fits = max(call.splits) <= room_in_rows
        most_rows = UNLIMITED if fits else max(1, room_in_rows // 2)
        # Packed rows go in as many chunks as exact ones: a link that wants compression is slow.
        rounds = plan_rounds(call.splits, self._chunks(call), most_rows)
        rows = max(span.rows for span in rounds[0])
        ring = len(rounds) if fits else min(len(rounds), max(2, room_in_rows // rows))
        return rounds, self._scratch.lease((ring, slots, rows, sent.width), sent.dtype)

    def _can_hold(self, call: Call) -> bool:
        """Whether memory allows the whole matrix, for a weight gradient in one GEMM."""
        return max(call.splits) * call.row_bytes <= self.workspace_bytes

    def _chunks(self, call: Call) -> int:
        if call.chunks is not None:
            return call.chunks
        longest = max(call.splits)
        if longest * call.row_bytes < self._sizes.cut_bytes:
            return 1
        pieces = ceil_div(self._sizes.pieces, self.wire.size - 1)
        return max(1, min(pieces, longest // self._sizes.chunk_rows))

    def _is_thin(self, call: Call) -> bool:
        if max(call.splits) >= self._sizes.thin_rows or call.by_rank:
            return False
        return self._chunks(call) == 1 and self._can_hold(call)
