"""The callbacks through which a backend hands over, or asks for, one piece of a matrix.

A piece is a run of rows. Both kinds of callback get it with the index of its first row in the
whole matrix.

The stream contract: a callback runs on the calling thread, with the caller's stream current. The
piece is ready in that stream's order, and the backend sends or overwrites it only after the work
that the callback has put on that stream. So a callback launches its kernels and returns without
waiting for them. If it uses another stream, it must make the current one wait for that before it
returns. It must not keep the piece, or start another call on the same group.
"""

from collections.abc import Callable

from torch import Tensor

from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.compute.gemm import Weight

Consumer = Callable[[Tensor, int], None]  # reads the piece
Producer = Callable[[Tensor, int], None]  # fills it with this rank's term of the sum


def rows_like(whole: Tensor, piece: Tensor, start: int) -> Tensor:
    """The rows of `whole` that correspond to `piece`."""
    rows = piece.shape[0]
    return whole if rows == whole.shape[0] else whole[start : start + rows]


def visit(call: Call, whole: Tensor, callback: Consumer | Producer) -> None:
    """As one piece, unless the call wants one for each rank."""
    start = 0
    for piece in whole.split(list(call.splits)) if call.by_rank else [whole]:
        callback(piece, start)
        start += piece.shape[0]


def copying_into(whole: Tensor) -> Consumer:
    def consume(piece: Tensor, start: int) -> None:
        rows_like(whole, piece, start).copy_(piece)

    return consume


def copying_from(whole: Tensor) -> Producer:
    def produce(piece: Tensor, start: int) -> None:
        piece.copy_(rows_like(whole, piece, start))

    return produce


def multiplying_into(out: Tensor, weight: Weight, bias: Tensor | None) -> Consumer:
    return lambda piece, start: weight.multiply(piece, rows_like(out, piece, start), bias)


def multiplying_from(input: Tensor, weight: Weight) -> Producer:
    return lambda piece, start: weight.multiply(rows_like(input, piece, start), piece)


def in_turn(first: Consumer, second: Consumer | None) -> Consumer:
    if second is None:
        return first

    def consume(piece: Tensor, start: int) -> None:
        first(piece, start)
        second(piece, start)

    return consume
