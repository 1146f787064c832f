"""The group's own collectives, in stock Megatron's schedule, or cut into chunks.

In one chunk it launches what Megatron does: a collective and a GEMM in turn, and in Column's
backward each transfer behind a whole GEMM. With more, chunk c holds the c-th part of every rank's
rows. It travels in one collective, which NCCL and HCCL route as well as the hardware allows, and
is multiplied in one batched GEMM.
"""

from collections.abc import Sequence

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer, Producer, visit
from tp_layers.kernels.backends.schedules import gather_in_one_collective
from tp_layers.kernels.backends.transport import Table, Transport
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import Pending, all_of

# On a CPU an all-reduce of this size goes in two halves. More would cost too much on a fast link.
_HALVED_BYTES = 4 << 20


class PlainBackend(Transport):
    name = "plain"
    trusted = True
    compresses = True
    checks_call_agreement = True
    overlaps = True
    in_one_piece = True

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        return (None, 2, 4, 8) if call.is_even else (None,)

    def start_gather(
        self,
        call: Call,
        shard: Tensor,
        on_piece: Consumer | None = None,
        on_whole: Consumer | None = None,
        at_once: bool = False,
    ) -> Pending[None]:
        count = _chunks(call)
        if count == 1 or on_piece is None:
            return gather_in_one_collective(self.wire, call, shard, on_piece, on_whole, at_once)
        rows = len(shard) // count
        gathered = shard.new_empty(count, self.wire.size, rows, call.width)
        chunks = list(zip(shard.chunk(count), gathered.flatten(1, 2), strict=True))
        arriving = [collectives.all_gather(self.wire, call, *chunks[0])]

        def finish() -> None:
            for index in range(count):
                # Only one ahead: with one hardware queue, kernels start in the order of launch.
                if index + 1 < count:
                    arriving.append(collectives.all_gather(self.wire, call, *chunks[index + 1]))
                arriving[index].wait()
                on_piece(gathered[index], index * rows)
            if on_whole is not None:
                on_whole(gathered, 0)

        return self.wire.deferred(finish)

    def start_reduce_scatter(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        count = _chunks(call)
        if count == 1:
            terms = out.new_empty(sum(call.splits), call.width)
            visit(call, terms, produce)
            summing = collectives.reduce_scatter(self.wire, call, terms, out, at_once)
            return _with_bias([summing], out, bias)
        sums = []
        for index, total in enumerate(out.chunk(count)):
            terms = out.new_empty(self.wire.size, *total.shape)
            produce(terms, index * len(total))
            sums.append(collectives.reduce_scatter(self.wire, call, terms.flatten(0, 1), total))
        return _with_bias(sums, out, bias)

    def start_all_reduce(
        self,
        call: Call,
        produce: Producer,
        out: Tensor,
        bias: Tensor | None = None,
        at_once: bool = False,
    ) -> Pending[object]:
        count = _chunks(call)
        if call.chunks is None and out.is_cpu and call.op == Op.MATMUL_ALL_REDUCE:
            count = 1 + (out.nbytes >= _HALVED_BYTES)
        sums = []
        start = 0
        for terms in out.chunk(count) if count > 1 else [out]:
            produce(terms, start)
            sums.append(collectives.all_reduce(self.wire, call, terms, at_once and count == 1))
            start += len(terms)
        return _with_bias(sums, out, bias)

    def _start_exact_all_to_all(
        self, call: Call, rows: Table, sent: Tensor, out: Tensor, at_once: bool
    ) -> Pending[object]:
        sends = rows[self.wire.rank]
        receives = [row[self.wire.rank] for row in rows]
        return collectives.all_to_all(self.wire, call, sent, out, sends, receives, at_once)


def _chunks(call: Call) -> int:
    """As many as are wanted, or fewer, so that all are equal."""
    if call.chunks is None or call.by_rank or not call.is_even or not call.splits[0]:
        return 1
    return next(count for count in range(call.chunks, 0, -1) if call.splits[0] % count == 0)


def _with_bias(sums: list[Pending[Tensor]], out: Tensor, bias: Tensor | None) -> Pending[object]:
    summing = all_of(sums)
    return summing if bias is None else summing.then(lambda _: out.add_(bias))
