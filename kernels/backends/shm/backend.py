"""CPU ranks on one host: a GEMM reads its peers' rows from shared memory, or writes into it.

Nothing travels, so a call takes as few rounds as the workspace allows, and leaves the last one
open. A rank handles its own rows between publishing and waiting, which absorbs a peer's lateness.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, in_turn
from tp_layers.kernels.backends.shm.protocol import QUARTERS, Rounds
from tp_layers.kernels.backends.transport import Lockstep, Table, Transport, Turns
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.comm.rounds import Round, ceil_div, plan_rounds
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute import native
from tp_layers.kernels.compute.reduce import sum_parts
from tp_layers.kernels.errors import BackendUnavailableError, warn_once

# Shards below this are multiplied as one matrix: two small GEMMs cost more than a short wait.
_THIN_ROWS = 256
# Below this every rank sums everything itself, which saves the second round of an all-reduce.
_SMALL_BYTES = 256 << 10


class _Views(NamedTuple):
    """One round at one place in the workspace."""

    slots: list[Tensor]  # [the round's rows, width]: one that all share, or one for each rank
    pieces: list[Tensor]  # the spans of the slot that this rank writes
    terms: list[Tensor]  # this rank's span of every slot


class _Places(dict[int, _Views]):
    """A round's views by their first quarter, each made when it is first needed."""

    def __init__(self, rounds: Rounds, rank: int, call: Call, slots: int, spans: Round) -> None:
        self.spans = spans
        self._rounds = rounds
        self._rank = rank
        self._dtype = call.dtype
        self._shape = torch.Size((slots, sum(span.rows for span in spans), call.width))
        self._bytes = self._shape.numel() * call.dtype.itemsize
        self.quarters = max(1, ceil_div(self._bytes, rounds.quarter_bytes))

    def __missing__(self, quarter: int) -> _Views:
        with torch.inference_mode(False):  # they are cached, and must stay writable
            raw = self._rounds.memory.narrow(0, quarter * self._rounds.quarter_bytes, self._bytes)
            slots = list(raw.view(self._dtype).view(self._shape))
            pieces = [span.in_buffer(slots[self._rank % len(slots)]) for span in self.spans]
            own = self.spans[self._rank % len(self.spans)]
            self[quarter] = _Views(slots, pieces, [own.in_buffer(slot) for slot in slots])
        return self[quarter]


class _Layout(NamedTuple):
    """Where a call's rows lie in the workspace. Cached, or it would be most of a small call."""

    rounds: list[_Places]
    is_thin: bool  # a callback gets all ranks' rows at once


def _lay_out(rounds: Rounds, rank: int, call: Call, slots: int, splits: tuple[int, ...]) -> _Layout:
    if call.compress:
        warn_once(f"shm ignores compress={call.compress!r}: nothing travels within one host")
    most_rows = _half_bytes(rounds) // (slots * len(splits) * call.row_bytes)
    plan = plan_rounds(splits, call.chunks or 1, most_rows)
    is_thin = len(plan) == 1 and max(splits) < _THIN_ROWS and not call.by_rank
    return _Layout([_Places(rounds, rank, call, slots, spans) for spans in plan], is_thin)


def _half_bytes(rounds: Rounds) -> int:
    return rounds.quarter_bytes * QUARTERS // 2


class SharedMemoryBackend(Transport):
    name = "shm"
    device_types = ("cpu",)
    trusted = True
    compresses = True
    stays_exact = True
    checks_call_agreement = True

    def __init__(self, wire: Wire, device: torch.device) -> None:
        super().__init__(wire, device)
        if wire.board is None:
            raise BackendUnavailableError(wire.why_no_board)
        self._rounds = Rounds(wire, self.workspace_bytes)
        self._layout = functools.lru_cache(64)(functools.partial(_lay_out, self._rounds, wire.rank))

    @classmethod
    def why_unavailable(cls) -> str | None:
        return native.WHY_MISSING

    def why_declined(self, call: Call) -> str | None:
        if call.row_bytes * self.wire.size**2 > _half_bytes(self._rounds):
            return "a row is too wide for the workspace (TP_LAYERS_WORKSPACE_MB sets its size)"
        return None

    def restart(self) -> None:
        self._rounds.restart()

    def start_gather(
        self,
        call: Call,
        shard: Tensor,
        on_piece: Consumer | None = None,
        on_whole: Consumer | None = None,
        at_once: bool = False,
    ) -> Pending[None]:
        rank = self.wire.rank
        rounds, is_thin = self._layout(call, 1, call.splits)
        if is_thin:
            on_whole = in_turn(on_piece, on_whole)
            on_piece = None
        elif len(rounds) > 1:
            on_piece = in_turn(on_piece, on_whole)
            on_whole = None

        def read(spans: Round, views: _Views, own: Tensor) -> None:
            if on_piece is not None and spans[rank].rows:
                on_piece(own, spans[rank].start)
            for peer in self.wire.peers:
                self._rounds.wait(peer)
                if on_piece is not None and spans[peer].rows:
                    on_piece(views.pieces[peer], spans[peer].start)
            if on_whole is not None:
                on_whole(views.slots[0], 0)

        pending = DONE
        for places in rounds:
            pending.wait()
            views = places[self._rounds.begin(call.op, places.quarters)]
            own = shard if len(rounds) == 1 else places.spans[rank].in_shard(shard)
            views.pieces[rank].copy_(own)
            pending = self._rounds.publish(
                call.op, functools.partial(read, places.spans, views, own)
            )
        return pending

    def start_reduce_scatter(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        rank = self.wire.rank
        rounds, is_thin = self._layout(call, self.wire.size, call.splits)
        pending = DONE
        for places in rounds:
            pending.wait()
            spans = places.spans
            slots, pieces, terms = places[self._rounds.begin(call.op, places.quarters)]
            if is_thin:
                produce(slots[rank], 0)
                return self._publish_terms(call, out, terms, bias)
            for peer in self.wire.peers:
                if spans[peer].rows:
                    produce(pieces[peer], spans[peer].start)
            total = out if len(rounds) == 1 else spans[rank].in_shard(out)
            terms = [*terms[:rank], total, *terms[rank + 1 :]]
            pending = self._publish_terms(call, total, terms, bias)
            if spans[rank].rows:
                produce(total, spans[rank].start)
        return pending

    def start_all_reduce(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        rows = sum(call.splits)
        if self.wire.size > 2 and rows * call.row_bytes > _SMALL_BYTES:
            return self._start_two_shot_all_reduce(call, produce, out, bias, at_once)
        # One shot: every rank adds the same terms in the same order, so all get the same bits.
        rounds = self._layout(call, self.wire.size, (rows,)).rounds
        pending = DONE
        for places in rounds:
            pending.wait()
            (span,) = places.spans
            slots = places[self._rounds.begin(call.op, places.quarters)].slots
            produce(slots[self.wire.rank], span.start)
            total = out if len(rounds) == 1 else span.in_whole(out)
            pending = self._publish_terms(call, total, slots, bias)
        return pending

    def start_all_to_all(
        self, call: Call, rows: Table, sent: Tensor, out: Tensor, at_once: bool = False
    ) -> Pending[object]:
        return self._start_exact_all_to_all(call, rows, sent, out, at_once)

    def in_lockstep(self, turns: Turns, work: Callable[[Lockstep], None]) -> bool:
        rounds = self._rounds
        total = self.wire.size * 2 * turns.slot_bytes
        if total > _half_bytes(rounds):
            return False
        first = rounds.begin(turns.op, ceil_div(total, rounds.quarter_bytes))
        memory = rounds.memory.narrow(0, first * rounds.quarter_bytes, total)

        def read() -> None:
            for peer in self.wire.peers:
                rounds.wait(peer)
            slots = memory.view(self.wire.size, 2, turns.slot_bytes)
            work(Lockstep(slots, self.wire.rank, *rounds.take_turns(turns.op, turns.steps)))

        rounds.publish(turns.op, read).wait()
        return True

    def _publish_terms(
        self, call: Call, total: Tensor, terms: list[Tensor], bias: Tensor | None
    ) -> Pending[None]:
        def read() -> None:
            for peer in self.wire.peers:
                self._rounds.wait(peer)
            sum_parts(total, terms, bias)

        return self._rounds.publish(call.op, read)
