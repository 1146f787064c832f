"""The group's own collectives, in stock Megatron's schedule, or cut into chunks.

In one chunk it launches what Megatron does: a collective and a GEMM in turn, and in Column's
backward each transfer behind a whole GEMM. With more, chunk c holds the c-th part of every rank's
rows. It travels in one collective, which NCCL and HCCL route as well as the hardware allows, and
is multiplied in one batched GEMM.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from tp_layers.kernels.backends.pieces import Consumer
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.transport import AsyncTransport
from tp_layers.kernels.comm import collectives
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient

# On a CPU an all-reduce of this size goes in two halves. More would cost too much on a fast link.
_HALVED_BYTES = 4 << 20


class PlainBackend(AsyncTransport, ReferenceBackend):
    """The moves without a matmul are the reference's: one collective each."""

    name = "plain"

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        return (None, 2, 4, 8) if call.is_even else (None,)

    def all_gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        on_gathered: Consumer | None,
    ) -> None:
        gathered = self._gather_matmul(call, shard, weight, out, bias)
        if on_gathered is not None:
            on_gathered(self._by_rank(call, gathered), 0)

    def column_forward(
        self, call: Call, shard: Tensor, weight: Weight, bias: Tensor | None, keep: bool
    ) -> list[Tensor]:
        out = shard.new_empty(sum(call.splits), weight.matrix.shape[1])
        gathered = self._gather_matmul(call, shard, weight, out, bias)
        return [out, self._by_rank(call, gathered)] if keep else [out]

    def row_backward(
        self, call: Call, shard: Tensor, weight: Weight, input: Tensor, gradient: WeightGradient
    ) -> Tensor:
        # The sum over rows takes them in any order, and `input` is the narrower one to reorder.
        def reorder() -> None:
            nonlocal input
            input = _swap_blocks(input, self.wire.size, _chunks(call))

        grad_input = input.new_empty(input.shape)
        gathered = self._gather_matmul(call, shard, weight, grad_input, None, reorder)
        gradient.add(gathered, input)
        return grad_input

    def matmul_reduce_scatter(
        self, call: Call, input: Tensor, weight: Weight, out: Tensor, bias: Tensor | None
    ) -> None:
        self.matmul_reduce(call, input, weight, out, None)
        if bias is not None:
            out += bias

    matmul_all_reduce = matmul_reduce_scatter  # `matmul_reduce` does either, as `call.op` says

    def matmul_reduce(
        self,
        call: Call,
        input: Tensor,
        weight: Weight,
        out: Tensor,
        meanwhile: Callable[[], None] | None,
    ) -> None:
        wire, count = self.wire, _chunks(call)
        if call.chunks is None and out.is_cpu and call.op == Op.MATMUL_ALL_REDUCE:
            count = 1 + (out.nbytes >= _HALVED_BYTES)
        at_once, pending = count == 1 and meanwhile is None, []
        if call.op != Op.MATMUL_REDUCE_SCATTER:
            chunks = zip(input.chunk(count), out.chunk(count), strict=True) if count > 1 else None
            for rows, terms in chunks or [(input, out)]:
                weight.multiply(rows, terms)
                pending.append(collectives.all_reduce(wire, call, terms, at_once))
        elif count == 1:
            weight.multiply(input, terms := out.new_empty(len(input), call.width))
            pending.append(collectives.reduce_scatter(wire, call, terms, out, at_once))
        else:
            inputs = input.unflatten(0, (wire.size, count, -1)).unbind(1)
            for blocks, total in zip(inputs, out.chunk(count), strict=True):
                weight.multiply_blocks(blocks, terms := out.new_empty(wire.size, *total.shape))
                pending.append(collectives.reduce_scatter(wire, call, terms.flatten(0, 1), total))
        if meanwhile is not None:
            meanwhile()
        for wait in pending:
            wait()

    def _can_hold(self, call: Call) -> bool:
        return True  # as Megatron does

    def _gather_matmul(
        self,
        call: Call,
        shard: Tensor,
        weight: Weight,
        out: Tensor,
        bias: Tensor | None,
        while_first_travels: Callable[[], None] | None = None,  # only if there are several chunks
    ) -> Tensor:
        """Returns the gathered rows, chunk after chunk."""
        if (count := _chunks(call)) == 1:
            weight.multiply(gathered := self._gathered(call, shard), out, bias)
            return gathered
        gathered = shard.new_empty(len(out), call.width)
        chunks = list(zip(shard.chunk(count), gathered.chunk(count), strict=True))
        outs = out.unflatten(0, (self.wire.size, count, -1)).unbind(1)
        following = collectives.all_gather(self.wire, call, *chunks[0])
        if while_first_travels is not None:
            while_first_travels()
        # Only one chunk ahead: with one hardware queue, kernels start in the order of their launch.
        for index in range(count):
            arrived = following
            if index + 1 < count:
                following = collectives.all_gather(self.wire, call, *chunks[index + 1])
            weight.multiply_blocks(arrived().unflatten(0, (self.wire.size, -1)), outs[index], bias)
        return gathered

    def _by_rank(self, call: Call, by_chunk: Tensor) -> Tensor:
        return _swap_blocks(by_chunk, _chunks(call), self.wire.size)


def _chunks(call: Call) -> int:
    """As many as are wanted, or fewer, so that all are equal."""
    if call.chunks is None or not call.is_even or not call.splits[0]:
        return 1
    return next(count for count in range(call.chunks, 0, -1) if call.splits[0] % count == 0)


def _swap_blocks(matrix: Tensor, outer: int, inner: int) -> Tensor:
    """Rows in the order [outer, inner, rest] -> [inner, outer, rest]"""
    if 1 in (outer, inner):
        return matrix
    return matrix.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
