"""A call, described by what all ranks agree on."""

from enum import StrEnum, auto
from typing import NamedTuple

import torch


class Op(StrEnum):
    """Every op that communicates. A member equals its name in lower case."""

    ALL_GATHER_MATMUL = auto()
    ALL_GATHER_MATMUL_V2 = auto()  # also hands over the gathered rows
    MATMUL_REDUCE_SCATTER = auto()
    MATMUL_ALL_REDUCE = auto()
    MATMUL_ALL_REDUCE_W8A16 = auto()

    # A layer's whole backward pass. `Call.parts` gives the ops that each consists of.
    ROW_BACKWARD = auto()
    COLUMN_BACKWARD = auto()
    COLUMN_BACKWARD_KEPT = auto()  # the forward pass kept the gathered input
    COLUMN_BACKWARD_ALL_REDUCE = auto()  # without sequence parallelism

    # Only a Transport has these.
    OPEN_ALL_GATHER_MATMUL = auto()  # these three stay open while other layers compute
    OPEN_MATMUL_REDUCE_SCATTER = auto()
    OPEN_MATMUL_ALL_REDUCE = auto()
    ALL_GATHER_WEIGHT_GRAD = auto()
    LSTM_ALL_GATHER_MATMUL = auto()
    LSTM_MATMUL_REDUCE_SCATTER = auto()
    ALL_GATHER = auto()
    REDUCE_SCATTER = auto()
    ALL_REDUCE = auto()
    ALL_TO_ALL = auto()
    EXPERT_COUNTS = auto()
    EXPERT_DISPATCH = auto()  # tokens to their experts, or in backward their gradients back
    EXPERT_COMBINE = auto()
    CONSULT = auto()  # moves no tensor: the ranks settle how to run later calls

    # A whole pass of an LSTM on gathered weights, by its route. It consists of the plain moves.
    LSTM_BATCH_FORWARD = auto()
    LSTM_BATCH_BACKWARD = auto()
    LSTM_SEQUENCE_FORWARD = auto()
    LSTM_SEQUENCE_BACKWARD = auto()


GATHERING_MATMULS = (Op.ALL_GATHER_MATMUL, Op.ALL_GATHER_MATMUL_V2)
ALL_REDUCING_MATMULS = (Op.MATMUL_ALL_REDUCE, Op.MATMUL_ALL_REDUCE_W8A16)
MATMULS = (*GATHERING_MATMULS, Op.MATMUL_REDUCE_SCATTER, *ALL_REDUCING_MATMULS)
COLUMN_BACKWARDS = (Op.COLUMN_BACKWARD, Op.COLUMN_BACKWARD_KEPT, Op.COLUMN_BACKWARD_ALL_REDUCE)
LINEAR_OPS = (*MATMULS, Op.ROW_BACKWARD, *COLUMN_BACKWARDS)
OPEN_OPS = (Op.OPEN_ALL_GATHER_MATMUL, Op.OPEN_MATMUL_REDUCE_SCATTER, Op.OPEN_MATMUL_ALL_REDUCE)
EXPERT_OPS = (Op.EXPERT_DISPATCH, Op.EXPERT_COMBINE)
# What travels in these is activations or their gradients. All other ops stay exact.
COMPRESSIBLE = (*LINEAR_OPS, *OPEN_OPS, *EXPERT_OPS, Op.ALL_GATHER_WEIGHT_GRAD)

SMALL_ROWS = 128  # a GEMM's tile on an accelerator

_PARTS: dict[str, tuple[Op, ...]] = {
    Op.ROW_BACKWARD: (Op.ALL_GATHER_MATMUL,),
    Op.COLUMN_BACKWARD: (Op.MATMUL_REDUCE_SCATTER, Op.ALL_GATHER_WEIGHT_GRAD),
    Op.COLUMN_BACKWARD_KEPT: (Op.MATMUL_REDUCE_SCATTER,),
    Op.COLUMN_BACKWARD_ALL_REDUCE: (Op.MATMUL_ALL_REDUCE,),
    Op.OPEN_ALL_GATHER_MATMUL: (Op.ALL_GATHER_MATMUL,),
    Op.OPEN_MATMUL_REDUCE_SCATTER: (Op.MATMUL_REDUCE_SCATTER,),
    Op.OPEN_MATMUL_ALL_REDUCE: (Op.MATMUL_ALL_REDUCE,),
    Op.LSTM_BATCH_FORWARD: (Op.ALL_GATHER,),
    Op.LSTM_BATCH_BACKWARD: (Op.REDUCE_SCATTER, Op.ALL_GATHER),
    Op.LSTM_SEQUENCE_FORWARD: (Op.ALL_GATHER,),
    Op.LSTM_SEQUENCE_BACKWARD: (Op.REDUCE_SCATTER, Op.ALL_GATHER),
}


class Call(NamedTuple):
    """Every choice that the ranks must share rests on these fields alone."""

    op: str  # an Op
    dtype: torch.dtype
    splits: tuple[int, ...]  # each rank's rows
    width: int  # of the matrix that travels: k when gathering, n when reducing
    chunks: int | None = None  # the pieces in each rank's rows, if they are not left to the backend
    by_rank: bool = False  # a piece holds one rank's rows, and equal shards are cut alike
    compress: str | None = None  # "int8": the matrix travels in 8 bits

    @property
    def row_bytes(self) -> int:
        return max(1, self.width * self.dtype.itemsize)

    @property
    def is_even(self) -> bool:
        return min(self.splits) == max(self.splits)

    @property
    def is_small(self) -> bool:
        """As in decoding: there is too little to hide, and every further launch shows."""
        return max(self.splits) < SMALL_ROWS

    @property
    def parts(self) -> list["Call"]:
        """The collectives of a backward pass, the input gradient's first. Any other call itself."""
        return [self._replace(op=op) for op in _PARTS.get(self.op, (self.op,))]

    def __str__(self) -> str:
        sizes = f"splits={list(self.splits)}, width={self.width}, chunks={self.chunks or 'auto'}"
        codec = f", compress={self.compress}" if self.compress else ""
        return f"{self.op}({self.dtype}, {sizes}{codec})"
