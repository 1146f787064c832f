"""Exchanges of matrices that are sharded by column, such as an LSTM's hidden state.

The backends move rows. So the ranks' column blocks are padded to the widest, and treated as if
they were stacked: rank r's block is rows r × rows to (r + 1) × rows of one tall matrix.
"""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from tp_layers.kernels.backends.pieces import rows_like
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.runtime.group import Group
from tp_layers.kernels.transfers import able


class Columns:
    """`total` columns over the ranks. One rank alone needs no `transport`.

    A product takes one weight for each of `blocks`. Those are the ranks' columns, so that each is
    multiplied as it arrives, or all columns together if they arrive together.
    """

    def __init__(self, group: Group, total: int, op: Op, transport: Transport | None) -> None:
        self._group = group
        self._total = total
        self._op = op
        self._transport = transport
        self._widths = group.shares(total)
        self._by_rank = transport is None or not transport.in_one_piece or total % group.size > 0
        ends = [0, *accumulate(self._widths)] if self._by_rank else [0, total]
        self.blocks = [slice(*pair) for pair in pairwise(ends)]

    def start_gather(
        self,
        shard: Tensor,
        whole: Tensor,
        weights: list[Weight] | None = None,
        product: Tensor | None = None,
    ) -> Pending[object]:
        """whole = the blocks side by side, and product = Σ block[r] weights[r]."""
        if self._transport is None or self._group.size == 1:
            if shard is not whole:
                whole.copy_(shard)
            if weights and product is not None:
                weights[0].multiply(shard, product)
            return DONE
        rows, widest = shard.shape[0], self._widths[0]
        begun: set[int] = set()

        def consume_block(piece: Tensor, start: int) -> None:
            rank, first = divmod(start, max(rows, 1))
            block = piece if self._widths[rank] == widest else piece[:, : self._widths[rank]]
            whole[first : first + piece.shape[0], self.blocks[rank]] = block
            if weights and product is not None:
                # All blocks are cut at the same rows, so the first to reach a row starts its sum.
                weights[rank].multiply(
                    block, rows_like(product, piece, first), None, first in begun
                )
                begun.add(first)

        def consume_all(stacked: Tensor, start: int) -> None:
            self._unstacked(whole).copy_(stacked.view(self._group.size, rows, widest))
            if weights and product is not None:
                weights[0].multiply(whole, product)

        if shard.shape[1] < widest:
            shard = torch.nn.functional.pad(shard, (0, 1))
        consume = consume_block if self._by_rank else consume_all
        call = self._call(shard)
        return able(self._transport, call).start_gather(call, shard, consume)

    def start_reduce_scatter(
        self, input: Tensor, weights: list[Weight], out: Tensor
    ) -> Pending[object]:
        """out = this rank's block of Σ input [weights[0], weights[1], ...], summed over ranks."""
        if self._transport is None or self._group.size == 1:
            weights[0].multiply(input, out)
            return DONE
        rows, widest = input.shape[0], self._widths[0]

        def produce_block(piece: Tensor, start: int) -> None:
            rank, first = divmod(start, max(rows, 1))
            block = piece if self._widths[rank] == widest else piece[:, : self._widths[rank]]
            weights[rank].multiply(rows_like(input, piece, first), block)

        def produce_all(stacked: Tensor, start: int) -> None:
            weights[0].multiply(input, whole := out.new_empty(rows, self._total))
            stacked.view(self._group.size, rows, widest).copy_(self._unstacked(whole))

        total = out if out.shape[1] == widest else out.new_empty(rows, widest)
        produce = produce_block if self._by_rank else produce_all
        call = self._call(total)
        summing = able(self._transport, call).start_reduce_scatter(call, produce, total)
        return summing if total is out else summing.then(lambda _: out.copy_(total[:, :-1]))

    def _call(self, block: Tensor) -> Call:
        splits = (block.shape[0],) * self._group.size
        return Call(self._op, block.dtype, splits, block.shape[1], None, self._by_rank)

    def _unstacked(self, whole: Tensor) -> Tensor:
        """[rows, total] as [ranks, rows, columns of one]"""
        return whole.unflatten(1, (self._group.size, -1)).transpose(0, 1)


def gather_columns(group: Group, shard: Tensor, whole: Tensor) -> None:
    """whole = the ranks' blocks side by side, as a call of its own."""
    total = whole.shape[1]

    def work(transport: Transport, call: Call) -> None:
        Columns(group, total, Op.ALL_GATHER, transport).start_gather(shard, whole).wait()

    splits = (shard.shape[0],) * group.size
    width = group.shares(total)[0]
    group.run(Op.ALL_GATHER, shard, splits, width, work, details=f"{total} columns")
