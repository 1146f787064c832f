"""CPU ranks on one host: a GEMM reads its peers' rows from shared memory, or writes into it."""

import functools

import torch
from torch import Tensor

from tp_layers.kernels import native, settings
from tp_layers.kernels.backends.base import Call, Consumer, Producer, Transport, copying_into
from tp_layers.kernels.backends.lockstep import Lockstep, encode
from tp_layers.kernels.partial_sums import sum_parts
from tp_layers.kernels.schedule import Round, plan_rounds
from tp_layers.kernels.wire import Wire

# Shards below this are multiplied as one matrix: a second GEMM costs more than its slack saves.
_THIN_ROWS = 256
# Below this every rank sums everything itself, which saves the second round of an all-reduce.
_SMALL_BYTES = 256 << 10


@functools.lru_cache(maxsize=256)
def _describe(call: Call) -> bytes:
    return encode(str(call))


def _view(halves: Tensor, half: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with torch.inference_mode(False):  # it is cached, and must stay writable
        return halves[half].view(dtype)[: torch.Size(shape).numel()].view(shape)


def _slots(halves: Tensor, half: int, dtype: torch.dtype, shape: tuple[int, ...]) -> list[Tensor]:
    with torch.inference_mode(False):
        return list(_view(halves, half, dtype, shape))


class SharedMemoryBackend(Transport):
    name = "shm"
    device_types = ("cpu",)

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        self._step = Lockstep(wire, settings.workspace_bytes("cpu"))
        # Making views would be most of a small call's time.
        self._view = functools.lru_cache(64)(functools.partial(_view, self._step.halves))
        self._slots = functools.lru_cache(64)(functools.partial(_slots, self._step.halves))

    @classmethod
    def why_unavailable(cls) -> str | None:
        return native.WHY_MISSING

    def why_declined(self, call: Call) -> str | None:
        if call.row_bytes * self.wire.size > self._step.slot_bytes:
            return "a row is too wide for the workspace (TP_LAYERS_WORKSPACE_MB sets its size)"
        return None

    def refuse(self, reason: str) -> None:
        self._step.begin("a refused call", encode(reason))
        self._step.publish()

    def abandon(self, reason: str) -> None:
        self._step.announce_failure(reason)

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        step = self._step
        rounds = self._plan(call, spans_in_slot=1)
        for spans in rounds:
            half = step.begin(call.op, _describe(call))
            buffer = self._view(half, call.dtype, (_rows(spans), call.width))
            own = spans[self.wire.rank]
            piece = shard if len(rounds) == 1 else own.in_shard(shard)
            own.in_buffer(buffer).copy_(piece)
            step.publish()
            if _is_thin(call, rounds):
                step.wait_for_all()
                consume(buffer, 0)
                return
            if own.rows:
                consume(piece, own.start)
            for peer in self.wire.peers:
                step.wait(peer)
                if spans[peer].rows:
                    consume(spans[peer].in_buffer(buffer), spans[peer].start)

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        step, rank = self._step, self.wire.rank
        rounds = self._plan(call, spans_in_slot=self.wire.size)
        for spans in rounds:
            slots = self._begin_with_slots(call, _rows(spans))
            own = spans[rank]
            total = out if len(rounds) == 1 else own.in_shard(out)
            terms = [own.in_buffer(slot) for slot in slots]
            if _is_thin(call, rounds):
                produce(slots[rank], 0)
                step.publish()
            else:
                for span in (spans[peer] for peer in self.wire.peers if spans[peer].rows):
                    produce(span.in_buffer(slots[rank]), span.start)
                step.publish()
                if own.rows:
                    produce(total, own.start)
                terms[rank] = total
            step.wait_for_all()
            sum_parts(total, terms, bias)

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        step, rank, rows = self._step, self.wire.rank, out.shape[0]
        if self.wire.size > 2 and rows * call.row_bytes > _SMALL_BYTES:
            own = out.split(list(call.splits))[rank]
            self.reduce_scatter(call, produce, own, bias)
            self.gather(call, own, copying_into(out))
            return
        # Every rank adds the same terms in the same order, so all get the same bits.
        for (span,) in plan_rounds((rows,), call.chunks or 1, step.slot_bytes // call.row_bytes):
            slots = self._begin_with_slots(call, span.rows)
            produce(slots[rank], span.start)
            step.publish()
            step.wait_for_all()
            sum_parts(out if span.rows == rows else span.in_whole(out), slots, bias)

    def _plan(self, call: Call, spans_in_slot: int) -> tuple[Round, ...]:
        # Nothing travels, so more rounds than the workspace demands would only add waits.
        most_rows = self._step.slot_bytes // (spans_in_slot * call.row_bytes)
        return plan_rounds(call.splits, call.chunks or 1, most_rows)

    def _begin_with_slots(self, call: Call, rows: int) -> list[Tensor]:
        """Starts a round in which each rank writes a [rows, width] of its own."""
        half = self._step.begin(call.op, _describe(call))
        return self._slots(half, call.dtype, (self.wire.size, rows, call.width))


def _rows(spans: Round) -> int:
    return spans[-1].offset + spans[-1].rows


def _is_thin(call: Call, rounds: tuple[Round, ...]) -> bool:
    return len(rounds) == 1 and max(call.splits) < _THIN_ROWS and not call.by_rank
