"""A gather and a reduction in flight, along the steps of `routes.py`.

All ranks post the same steps in the same order, each as one batch, which is what NCCL and HCCL
need. Posting orders the transfer after the current stream, and waiting orders the stream after the
transfer; a buffer is reused only after that wait.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from itertools import accumulate

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer
from tp_layers.kernels.backends.pipeline.routes import Step
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import Round
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.reduce import sum_terms

UNLIMITED = 1 << 50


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
        depth: int,
        ring: int,
    ) -> None:
        self._wire = wire
        self._op = op
        self._steps = steps
        self._rounds = rounds
        self._place = place
        self._depth = depth
        self._ring = ring
        self._in_flight: deque[Pending[None]] = deque()
        self._posted = 0
        self._finished_rounds = 0
        self._post_ahead()

    @property
    def is_posted(self) -> bool:
        return self._posted == len(self._rounds) * len(self._steps)

    def finish_round(self, consume: Consumer | None) -> None:
        """Hands over each peer's piece of the next round as soon as it has arrived."""
        index = self._finished_rounds
        for step in self._steps:
            self._in_flight.popleft().wait()
            self._post_ahead()
            for _, owner in step.receives:
                span = self._rounds[index][owner]
                if consume is not None and span.rows:
                    consume(self._place(index, owner), span.start)
        self._finished_rounds += 1
        self._post_ahead()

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


class Slots:
    """How a round of a reduction lies in a buffer [slots, rows, width].

    Each owner's slots are this rank's term, then those that arrive, then at a relay their sum.
    """

    def __init__(self, steps: list[Step], rank: int, size: int) -> None:
        arriving = Counter(hop.owner for step in steps for hop in step.sends)
        self.terms = [1 + arriving[owner] for owner in range(size)]
        sizes = [terms + (terms > 1 and owner != rank) for owner, terms in enumerate(self.terms)]
        self.first = list(accumulate(sizes, initial=0))
        self.count = sum(sizes)


class Reduction:
    """One round. Making it computes and sends the terms of the peers' rows, a peer at a time.

    With `call.compress` the buffer holds packed rows, and this rank's terms stay outside it, and
    exact, until they leave. So a term is rounded once, and on another host once more in its sum.
    """

    def __init__(
        self,
        wire: Wire,
        call: Call,
        steps: list[Step],
        slots: Slots,
        spans: Round,
        buffer: Tensor,
        produce: Producer,
    ) -> None:
        self._rank = wire.rank
        self._call = call
        self._slots = slots
        self._spans = spans
        self._buffer = buffer
        self._produce = produce
        self._own_term: Tensor | None = None
        self._in_flight: deque[Pending[None]] = deque()
        filled = [1] * wire.size
        for step in reversed(steps):  # what a gather receives is sent here
            sends = [(peer, self._partial_sum(owner)) for peer, owner in step.receives]
            receives = []
            for peer, owner in step.sends:
                receives.append((peer, self._slot(owner, filled[owner])))
                filled[owner] += 1
            self._in_flight.append(wire.post(call.op, sends, receives))

    def add_own_term(self) -> None:
        self._own_term = self._term(self._rank)

    def finish(self, out: Tensor, bias: Tensor | None) -> None:
        """This round's rows of out [this rank's rows, width] = the sum + bias"""
        total = self._spans[self._rank].in_shard(out)
        self._sum(self._rank, self._own_term, total, bias)

    def _slot(self, owner: int, index: int) -> Tensor:
        return self._buffer[self._slots.first[owner] + index, : self._spans[owner].rows]

    def _term(self, owner: int) -> Tensor:
        span = self._spans[owner]
        if self._call.compress:
            term = self._buffer.new_empty(span.rows, self._call.width, dtype=self._call.dtype)
        else:
            term = self._slot(owner, 0)
        if span.rows:
            self._produce(term, span.start)
        return term

    def _partial_sum(self, owner: int) -> Tensor:
        """This rank's term, and at a relay those of its whole host, ready to leave."""
        total = term = self._term(owner)
        count = self._slots.terms[owner]
        if count > 1:
            total = term if self._call.compress else self._slot(owner, count)
            self._sum(owner, term, total, None)
        return codec.pack(total, self._slot(owner, 0)) if self._call.compress else total

    def _sum(self, owner: int, own: Tensor | None, out: Tensor, bias: Tensor | None) -> None:
        while self._in_flight:
            self._in_flight.popleft().wait()
        first = self._slots.first[owner]
        terms = self._buffer[first : first + self._slots.terms[owner], : self._spans[owner].rows]
        if self._call.compress:
            codec.unpack_sum(terms[1:], out, own, bias)
        else:
            sum_terms(out, terms, bias)
