"""The callbacks through which a backend hands over, or asks for, one piece of a matrix.

A piece is a run of rows, and a callback gets it with the index of its first row. Where one
collective carries a chunk of every rank's shard, a piece is those runs together:

    [rows, width]                  from row `start` of the whole matrix
    [ranks, rows, width]           from row `start` of each shard
    [chunks, ranks, rows, width]   all of the matrix, chunk after chunk

The stream contract: a callback runs on the thread that starts or waits, with that thread's stream
current. The piece is ready in that stream's order, and the backend sends or overwrites it only
after the work that the callback has put on that stream. So a callback launches its kernels and
returns without waiting for them. If it uses another stream, it must make the current one wait for
that before it returns. It must not keep the piece, or start another call on the same group.
"""

from collections.abc import Callable

from torch import Tensor

from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient

Consumer = Callable[[Tensor, int], None]  # reads the piece
Producer = Callable[[Tensor, int], None]  # fills it with this rank's term of the sum


def rows_like(whole: Tensor, piece: Tensor, start: int) -> Tensor:
    """The rows of `whole` that correspond to `piece`, in its arrangement."""
    if piece.ndim == 2:
        rows = piece.shape[0]
        return whole if rows == whole.shape[0] else whole[start : start + rows]
    by_rank = whole.unflatten(0, (piece.shape[-3], -1))
    if piece.ndim == 3:
        return by_rank.narrow(1, start, piece.shape[1])
    return by_rank.unflatten(1, (piece.shape[0], -1)).transpose(0, 1)


def visit(call: Call, whole: Tensor, callback: Consumer | Producer) -> None:
    """As one piece, unless the call wants one for each rank."""
    start = 0
    for piece in whole.split(list(call.splits)) if call.by_rank else [whole]:
        callback(piece, start)
        start += piece.shape[0]


class CopyInto:
    """A Consumer. A transport may let the rows arrive in `whole` itself, and save the copy."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole

    def __call__(self, piece: Tensor, start: int) -> None:
        if piece is not self.whole:
            rows_like(self.whole, piece, start).copy_(piece)


def memory_for(on_whole: Consumer | None, call: Call, like: Tensor) -> Tensor:
    """Where to gather the matrix that `on_whole` is to see."""
    if isinstance(on_whole, CopyInto):
        return on_whole.whole
    return like.new_empty(sum(call.splits), call.width)


def copying_from(whole: Tensor) -> Producer:
    def produce(piece: Tensor, start: int) -> None:
        piece.copy_(rows_like(whole, piece, start))

    return produce


def multiplying_into(out: Tensor, weight: Weight, bias: Tensor | None) -> Consumer:
    return lambda piece, start: weight.multiply(piece, rows_like(out, piece, start), bias)


def multiplying_from(input: Tensor, weight: Weight) -> Producer:
    return lambda piece, start: weight.multiply(rows_like(input, piece, start), piece)


def adding_wgrad(
    wire: Wire, gradient: WeightGradient, other: Tensor, gathers_input: bool
) -> Consumer:
    """gradient += δYᵀ X. Column gathers X and has δY as `other`, and Row the reverse."""

    def consume(piece: Tensor, start: int) -> None:
        wire.agree()  # a call that the ranks then drop must have added nothing
        # A sum takes its rows in any order, so the narrower matrix is the one to rearrange.
        rows = rows_like(other, piece, start).flatten(0, -2)
        if gathers_input:
            gradient.add(rows, piece.flatten(0, -2))
        else:
            gradient.add(piece.flatten(0, -2), rows)

    return consume


def in_turn(first: Consumer | None, second: Consumer | None) -> Consumer:
    if first is None or second is None:
        return first or second or _ignore

    def consume(piece: Tensor, start: int) -> None:
        first(piece, start)
        second(piece, start)

    return consume


def _ignore(piece: Tensor, start: int) -> None:
    pass


def shifted(produce: Producer, first_row: int) -> Producer:
    """For a part of the matrix that begins at `first_row`."""
    return lambda piece, start: produce(piece, first_row + start)
