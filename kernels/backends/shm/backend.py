"""CPU ranks on one host: a GEMM reads its peers' rows from shared memory, or writes into it.

Nothing travels, so a call takes as few rounds as the workspace allows. Within a round a rank
handles its own rows between publishing and waiting, which absorbs a peer's lateness.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, copying_into, multiplying_into
from tp_layers.kernels.backends.shm.protocol import Lockstep, encode
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.rounds import Round, plan_rounds
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute import native
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient, sum_parts
from tp_layers.kernels.errors import warn_once

# Shards below this are multiplied as one matrix: two small GEMMs cost more than a short wait.
_THIN_ROWS = 256
# Below this every rank sums everything itself, which saves the second round of an all-reduce.
_SMALL_BYTES = 256 << 10


class _Views(NamedTuple):
    """One round in one half of the workspace."""

    slots: list[Tensor]  # [the round's rows, width]: one that all share, or one for each rank
    pieces: list[Tensor]  # the spans of the slot that this rank writes
    terms: list[Tensor]  # this rank's span of every slot


class _Layout(NamedTuple):
    """Where a call's rows lie in the workspace. Cached, or it would be most of a small call."""

    description: bytes
    rounds: list[tuple[Round, tuple[_Views, _Views]]]
    in_one_piece: bool  # the callback gets all ranks' rows at once


def _lay_out(step: Lockstep, rank: int, call: Call, slots: int, splits: tuple[int, ...]) -> _Layout:
    if call.compress:
        warn_once(f"shm ignores compress={call.compress!r}: nothing travels within one host")
    most_rows = step.halves.shape[1] // (slots * len(splits) * call.row_bytes)

    def views(spans: Round, half: Tensor) -> _Views:
        rows = sum(span.rows for span in spans)
        memory = half.view(call.dtype)[: slots * rows * call.width].view(slots, rows, call.width)
        pieces = [span.in_buffer(memory[rank % slots]) for span in spans]
        own = spans[rank % len(spans)]
        return _Views(list(memory), pieces, [own.in_buffer(slot) for slot in memory])

    with torch.inference_mode(False):  # they are cached, and must stay writable
        rounds = [
            (spans, (views(spans, step.halves[0]), views(spans, step.halves[1])))
            for spans in plan_rounds(splits, call.chunks or 1, most_rows)
        ]
    wants_one_gemm = max(splits) < _THIN_ROWS or call.op == Op.ALL_GATHER_WEIGHT_GRAD
    in_one_piece = len(rounds) == 1 and wants_one_gemm and not call.by_rank
    return _Layout(encode(str(call)), rounds, in_one_piece)


class SharedMemoryBackend(Transport):
    name = "shm"
    device_types = ("cpu",)
    trusted = True
    compresses = True  # it takes such calls, and runs them exactly

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        self._step = Lockstep(wire, self.workspace_bytes)
        self._layout = functools.lru_cache(64)(functools.partial(_lay_out, self._step, wire.rank))

    @classmethod
    def why_unavailable(cls) -> str | None:
        return native.WHY_MISSING

    def why_declined(self, call: Call) -> str | None:
        if call.row_bytes * self.wire.size**2 > self._step.halves.shape[1]:
            return "a row is too wide for the workspace (TP_LAYERS_WORKSPACE_MB sets its size)"
        return None

    def compare(self, op: str, description: str) -> None:
        """A round with no data, for a call that another backend takes."""
        self._step.begin(op, encode(description))
        self._step.publish()
        self._step.wait_for_all()

    def refuse(self, reason: str) -> bool:
        """A round whose description is the reason, which the peers then see as a mismatch."""
        self._step.begin("a refused call", encode(reason))
        self._step.publish()
        return True

    def abandon(self, reason: str) -> None:
        self._step.announce_failure(reason)

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        step, rank = self._step, self.wire.rank
        description, rounds, in_one_piece = self._layout(call, 1, call.splits)
        for spans, halves in rounds:
            slots, pieces, _ = halves[step.begin(call.op, description)]
            own = shard if len(rounds) == 1 else spans[rank].in_shard(shard)
            pieces[rank].copy_(own)
            step.publish()
            if in_one_piece:
                step.wait_for_all()
                consume(slots[0], 0)
                return
            if spans[rank].rows:
                consume(own, spans[rank].start)
            for peer in self.wire.peers:
                step.wait(peer)
                if spans[peer].rows:
                    consume(pieces[peer], spans[peer].start)

    def row_backward(
        self, call: Call, shard: Tensor, weight: Weight, input: Tensor, gradient: WeightGradient
    ) -> Tensor:
        (gathering,) = call.parts
        if not self._can_hold(gathering):
            return super().row_backward(call, shard, weight, input, gradient)
        grad_input = input.new_empty(input.shape)
        self.gather(gathering, shard, multiplying_into(grad_input, weight, None))
        # All rows still lie in the workspace, and stay until this rank begins another round.
        ((_, halves),) = self._layout(gathering, 1, call.splits).rounds
        gradient.add(halves[self._step.half].slots[0], input)
        return grad_input

    def _can_hold(self, call: Call) -> bool:
        return len(self._layout(call.parts[0], 1, call.splits).rounds) == 1

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        step, rank = self._step, self.wire.rank
        description, rounds, in_one_piece = self._layout(call, self.wire.size, call.splits)
        for spans, halves in rounds:
            slots, pieces, terms = halves[step.begin(call.op, description)]
            total = out if len(rounds) == 1 else spans[rank].in_shard(out)
            if in_one_piece:
                produce(slots[rank], 0)
                step.publish()
            else:
                for peer in self.wire.peers:
                    if spans[peer].rows:
                        produce(pieces[peer], spans[peer].start)
                step.publish()
                if spans[rank].rows:
                    produce(total, spans[rank].start)
                terms = [*terms[:rank], total, *terms[rank + 1 :]]
            step.wait_for_all()
            sum_parts(total, terms, bias)

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        step, rank, rows = self._step, self.wire.rank, sum(call.splits)
        if self.wire.size > 2 and rows * call.row_bytes > _SMALL_BYTES:
            own = out.split(list(call.splits))[rank]
            self.reduce_scatter(call, produce, own, bias)
            self.gather(call, own, copying_into(out))
            return
        # Every rank adds the same terms in the same order, so all get the same bits.
        description, rounds, _ = self._layout(call, self.wire.size, (rows,))
        for (span,), halves in rounds:
            slots = halves[step.begin(call.op, description)].slots
            produce(slots[rank], span.start)
            step.publish()
            step.wait_for_all()
            sum_parts(out if len(rounds) == 1 else span.in_whole(out), slots, bias)
