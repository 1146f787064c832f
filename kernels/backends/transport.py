"""Backends that only move pieces. The fused matmuls are written here once, on their transfers."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import ClassVar, NamedTuple

from torch import Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import (
    Consumer,
    CopyInto,
    Producer,
    in_turn,
    multiplying_from,
    multiplying_into,
)
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.compute.gemm import Weight

Table = Sequence[Sequence[int]]  # [sender][receiver]: the rows that travel between them


class Turns(NamedTuple):
    """A loop in native code, in each turn of which a rank fills a slot for its peers to read."""

    op: Op
    steps: int
    slot_bytes: int
    span: Callable[[int, int], slice]  # (sender, receiver) -> the bytes of the slot that it reads


class Lockstep(NamedTuple):
    """What such a loop runs on. It returns to Python whenever a peer's slot is not there yet."""

    slots: Tensor  # bytes: [ranks, 2, slot_bytes], the two in turn
    rank: int = 0
    wait: Callable[[int], None] = lambda turns: None  # until the peers have taken so many
    counters: tuple[int, int, int] = (0, 0, 0)  # if shared: the first's address, stride and value


class Transport(Backend):
    """Moves pieces, and leaves the arithmetic to callbacks; `pieces.py` has their contract.

    All ranks start the same transfers in the same order, and each may wait for them in any. A
    start may finish earlier transfers to make room, and does as much of its own as cannot wait.
    """

    ops = tuple(Op)
    overlaps: ClassVar[bool] = False  # the data moves while this rank computes
    stays_exact: ClassVar[bool] = False  # it takes calls with `compress`, and rounds nothing
    in_one_piece: ClassVar[bool] = False  # without `chunks` or `by_rank`, a piece is all rows

    # A transport overrides either these three, or the three starts that call them.

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        """Hands over every rank's rows as they arrive, in an order that is the same each time."""
        raise NotImplementedError

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        """Asks for every row once, and leaves the sum of this rank's rows in `out`."""
        raise NotImplementedError

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        """Asks for every row once, and leaves the whole sum in `out`."""
        raise NotImplementedError

    def start_gather(
        self,
        call: Call,
        shard: Tensor,
        on_piece: Consumer | None = None,
        on_whole: Consumer | None = None,
        at_once: bool = False,
    ) -> Pending[None]:
        self.gather(call, shard, in_turn(on_piece, on_whole))
        return DONE

    def start_reduce_scatter(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        """It has asked for every row when it returns."""
        self.reduce_scatter(call, produce, out, bias)
        return DONE

    def start_all_reduce(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        """It has asked for every row when it returns."""
        self.all_reduce(call, produce, out, bias)
        return DONE

    def start_all_to_all(
        self, call: Call, rows: Table, sent: Tensor, out: Tensor, at_once: bool = False
    ) -> Pending[object]:
        """`sent` holds the receivers' rows in turn, and `out` gets the senders' in turn.

        The counts are data: `call.splits` does not count.
        """
        if not call.compress:
            return self._start_exact_all_to_all(call, rows, sent.contiguous(), out, at_once)
        packed = codec.new_packed(out, len(out))
        arriving = self._start_exact_all_to_all(
            codec.on_the_wire(call), rows, codec.pack(sent), packed, at_once
        )
        return arriving.then(lambda _: codec.unpack(packed, out))

    def in_lockstep(self, turns: Turns, work: Callable[[Lockstep], None]) -> bool:
        """False, on all ranks, if the turns had better be ordinary transfers."""
        return False

    def _start_exact_all_to_all(
        self, call: Call, rows: Table, sent: Tensor, out: Tensor, at_once: bool
    ) -> Pending[object]:
        """Here every rank offers all of its rows, and the others pick theirs."""
        rank = self.wire.rank
        splits = tuple(map(sum, rows))
        starts = accumulate(splits[:-1], initial=0)
        firsts = [start + sum(row[:rank]) for start, row in zip(starts, rows, strict=True)]
        places = out.split([row[rank] for row in rows])

        def pick(piece: Tensor, start: int) -> None:
            for first, place in zip(firsts, places, strict=True):
                low = max(first, start)
                high = min(first + len(place), start + len(piece))
                if low < high:
                    place[low - first : high - first] = piece[low - start : high - start]

        return self.start_gather(call._replace(splits=splits), sent, pick, None, at_once)

    def _start_two_shot_all_reduce(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None, at_once: bool
    ) -> Pending[None]:
        """Each rank sums its share of the rows, and then all gather the sums."""
        own = out.split(list(call.splits))[self.wire.rank]
        summing = self.start_reduce_scatter(call, produce, own, bias, at_once)

        def share() -> Pending[None]:
            summing.wait()
            return self.start_gather(call, own, on_whole=CopyInto(out))

        return self.wire.deferred(share).then(Pending.wait)

    # The fused matmuls.

    def all_gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        on_gathered: Consumer | None,
    ) -> None:
        multiply = multiplying_into(out, weight, bias)
        self.start_gather(call, shard, multiply, on_gathered, at_once=True).wait()

    def matmul_reduce_scatter(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        multiply = multiplying_from(input, weight)
        self.start_reduce_scatter(call, multiply, out, bias, at_once=True).wait()

    def matmul_all_reduce(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        multiply = multiplying_from(input, weight)
        self.start_all_reduce(call, multiply, out, bias, at_once=True).wait()

    def start_row_forward(self, call: Call, input: Tensor, weight: Weight) -> Pending[Tensor]:
        out = self._new_sum(call, input)
        scatters = call.op == Op.MATMUL_REDUCE_SCATTER
        start = self.start_reduce_scatter if scatters else self.start_all_reduce
        return start(call, multiplying_from(input, weight), out).then(lambda _: out)
