"""A gather and a reduction in flight, along the steps of `routes.py`.

All ranks post the same steps in the same order, each as one batch, which is what NCCL and HCCL
need. Posting orders the transfer after the current stream, and waiting orders the stream after the
transfer; a buffer is reused only after that wait.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, rows_like
from tp_layers.kernels.backends.pipeline.routes import Step
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.rounds import Round, Span
from tp_layers.kernels.comm.wire import Transfer, Wire
from tp_layers.kernels.compute.reduce import sum_terms

UNLIMITED = 1 << 30


class Gather:
    """Starts when it is made. place(round, owner) is where those rows are, or will arrive.

    `depth` limits the steps in flight, and `ring` the rounds whose places are in use at once.
    """

    def __init__(
        self,
        wire: Wire,
        op: str,
        steps: list[Step],
        rounds: Sequence[Round],
        place: Callable[[int, int], Tensor],
        depth: int = UNLIMITED,
        ring: int = UNLIMITED,
    ) -> None:
        self._wire, self._op, self._steps, self._rounds = wire, op, steps, rounds
        self._place, self._depth, self._ring = place, depth, ring
        self._in_flight: deque[Transfer] = deque()
        self._posted = self._finished_rounds = 0
        self._post_ahead()

    def finish_round(self, consume: Consumer | None) -> None:
        """Hands over each peer's piece of the next round as soon as it has arrived."""
        index = self._finished_rounds
        for step in self._steps:
            self._in_flight.popleft().wait()
            self._post_ahead()
            for _, owner in step.receives:
                if consume is not None and (span := self._rounds[index][owner]).rows:
                    consume(self._place(index, owner), span.start)
        self._finished_rounds += 1
        self._post_ahead()

    def finish(self, consume: Consumer | None = None) -> None:
        for _ in self._rounds:
            self.finish_round(consume)

    def _post_ahead(self) -> None:
        while True:
            index, at = divmod(self._posted, len(self._steps))
            step = self._steps[at]
            if index >= min(len(self._rounds), self._finished_rounds + self._ring):
                return
            if len(self._in_flight) >= min(self._depth, step.lag or UNLIMITED):
                return
            sends = [(peer, self._place(index, owner)) for peer, owner in step.sends]
            receives = [(peer, self._place(index, owner)) for peer, owner in step.receives]
            self._in_flight.append(self._wire.post(self._op, sends, receives))
            self._posted += 1


class PackedGather(Gather):
    """Its places hold packed rows. It unpacks each peer's piece into `whole` as it arrives."""

    def __init__(self, whole: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._whole = whole

    def finish_round(self, consume: Consumer | None) -> None:
        def unpack(piece: Tensor, start: int) -> None:
            values = codec.unpack(piece, rows_like(self._whole, piece, start))
            if consume is not None:
                consume(values, start)

        super().finish_round(unpack)


class Slots:
    """How a round of a reduction lies in a buffer [slots, rows, width].

    Each owner's slots are this rank's term, then those that arrive, then at a relay their sum.
    """

    def __init__(self, steps: list[Step], rank: int, size: int) -> None:
        arriving = Counter(hop.owner for step in steps for hop in step.sends)
        self.terms = [1 + arriving[owner] for owner in range(size)]
        sizes = (terms + (terms > 1 and owner != rank) for owner, terms in enumerate(self.terms))
        *self.first, self.count = 0, *accumulate(sizes)


class Reduction:
    """One round. Making it computes and sends the terms of the peers' rows, a peer at a time."""

    def __init__(
        self,
        wire: Wire,
        op: str,
        steps: list[Step],
        slots: Slots,
        spans: Round,
        buffer: Tensor,
        produce: Producer,
    ) -> None:
        self._slots, self._spans, self._buffer, self._produce = slots, spans, buffer, produce
        self._rank = wire.rank
        self._in_flight: deque[Transfer] = deque()
        filled = [1] * wire.size
        for step in reversed(steps):  # what a gather receives is sent here
            sends = [(peer, self._partial_sum(owner)) for peer, owner in step.receives]
            receives = []
            for peer, owner in step.sends:
                receives.append((peer, self._slot(owner, filled[owner])))
                filled[owner] += 1
            self._in_flight.append(wire.post(op, sends, receives))

    @property
    def own(self) -> Span:
        return self._spans[self._rank]

    def add_own_term(self) -> None:
        self._term(self._rank)

    def finish(self, out: Tensor, bias: Tensor | None) -> None:
        """out [this rank's rows of the round, width] = the sum + bias"""
        self._sum(self._rank, out, bias)

    def _slot(self, owner: int, index: int) -> Tensor:
        return self._buffer[self._slots.first[owner] + index, : self._spans[owner].rows]

    def _place(self, owner: int) -> Tensor:
        """Of this rank's term."""
        return self._slot(owner, 0)

    def _term(self, owner: int) -> Tensor:
        term, span = self._place(owner), self._spans[owner]
        if span.rows:
            self._produce(term, span.start)
        return term

    def _partial_sum(self, owner: int) -> Tensor:
        """This rank's term, and at a relay those of its whole host."""
        total = self._term(owner)
        if (terms := self._slots.terms[owner]) > 1:
            self._sum(owner, total := self._slot(owner, terms), None)
        return total

    def _sum(self, owner: int, out: Tensor, bias: Tensor | None) -> None:
        sum_terms(out, self._arrived(owner), bias)

    def _arrived(self, owner: int) -> Tensor:
        """[terms, rows, width], with the slot of this rank's own first."""
        while self._in_flight:
            self._in_flight.popleft().wait()
        first = self._slots.first[owner]
        return self._buffer[first : first + self._slots.terms[owner], : self._spans[owner].rows]


class PackedReduction(Reduction):
    """Its buffer holds packed rows. This rank's terms stay outside it, and exact, until they leave.

    So whatever the rank count, a term is rounded once, and on another host once more in its sum.
    """

    def __init__(self, like: Tensor, *arguments: Any) -> None:
        self._like = like  # has the dtype and width of a term
        self._own_terms: dict[int, Tensor] = {}
        super().__init__(*arguments)

    def _place(self, owner: int) -> Tensor:
        self._own_terms[owner] = self._like.new_empty(self._spans[owner].rows, self._like.shape[1])
        return self._own_terms[owner]

    def _partial_sum(self, owner: int) -> Tensor:
        total = self._term(owner)
        if self._slots.terms[owner] > 1:
            self._sum(owner, total, None)
        return codec.pack(self._own_terms.pop(owner), self._slot(owner, 0))

    def _sum(self, owner: int, out: Tensor, bias: Tensor | None) -> None:
        codec.unpack_sum(self._arrived(owner)[1:], out, self._own_terms[owner], bias)
