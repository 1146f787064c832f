"""The halves of the fused ops, for a schedule that does other work while a transfer is open.

As in `ops.py`, matrices are 2-D, nothing is checked, and `splits` gives each rank's rows. An
exception may cut a schedule short, so these transfers may be dropped. They are no custom ops, so no
compiler or tracer can follow them.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.backends.pieces import CopyInto, copying_from, multiplying_into
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.runtime.group import Group

_Result = TypeVar("_Result")


def start_gather(group: Group, shard: Tensor, splits: Sequence[int], op: Op) -> Pending[Tensor]:
    """gather(shard). `op` says what it is for, and so whether it may be compressed."""
    whole = shard.new_empty(sum(splits), shard.shape[1])

    def work(transport: Transport, call: Call) -> Pending[Tensor]:
        return transport.start_gather(call, shard, None, CopyInto(whole)).then(lambda _: whole)

    return start(group, op, shard, splits, shard.shape[1], work)


def start_gather_matmul(
    group: Group,
    shard: Tensor,
    weight: Weight,
    bias: Tensor | None,
    splits: Sequence[int],
    pieces: int | None = None,
) -> Pending[tuple[Tensor, Tensor]]:
    """gather(shard) weight + bias, and gather(shard). The GEMM runs in the wait, piece by piece."""
    whole = shard.new_empty(sum(splits), shard.shape[1])
    out = shard.new_empty(len(whole), weight.matrix.shape[1])
    multiply = multiplying_into(out, weight, bias)

    def consume(piece: Tensor, start: int) -> None:
        # If this transfer was dropped, FSDP may have freed the parameters since.
        if has_memory(weight.matrix) and (bias is None or has_memory(bias)):
            multiply(piece, start)

    def work(transport: Transport, call: Call) -> Pending[tuple[Tensor, Tensor]]:
        arriving = transport.start_gather(_cut(call, pieces), shard, consume, CopyInto(whole))
        return arriving.then(lambda _: (out, whole))

    return start(group, Op.OPEN_ALL_GATHER_MATMUL, shard, splits, shard.shape[1], work)


def start_matmul_reduce(
    group: Group,
    input: Tensor,
    weight: Weight,
    splits: Sequence[int] | None,
    pieces: int | None = None,
) -> Pending[Tensor]:
    """Σ input weight: this rank's rows, or all without `splits`. The GEMM runs in the start."""

    def work(transport: Transport, call: Call) -> Pending[Tensor]:
        return transport.start_row_forward(_cut(call, pieces), input, weight)

    op = Op.OPEN_MATMUL_REDUCE_SCATTER
    if splits is None:
        op = Op.OPEN_MATMUL_ALL_REDUCE
        splits = group.shares(len(input))
    return start(group, op, input, splits, weight.matrix.shape[1], work)


def start_reduce(group: Group, terms: Tensor, splits: Sequence[int] | None) -> Pending[Tensor]:
    """Σ terms, never compressed: this rank's rows, or all without `splits`."""
    out = terms.new_empty(len(terms) if splits is None else splits[group.rank], terms.shape[1])

    def work(transport: Transport, call: Call) -> Pending[Tensor]:
        begin = transport.start_all_reduce if splits is None else transport.start_reduce_scatter
        return begin(call, copying_from(terms), out).then(lambda _: out)

    if splits is None:
        return start(group, Op.ALL_REDUCE, terms, group.shares(len(terms)), terms.shape[1], work)
    return start(group, Op.REDUCE_SCATTER, terms, splits, terms.shape[1], work)


def has_memory(tensor: Tensor) -> bool:
    """A framework may free a tensor's storage, and fill it again later."""
    return tensor.untyped_storage().nbytes() >= tensor.nbytes


def _cut(call: Call, pieces: int | None) -> Call:
    return call.parts[0]._replace(chunks=call.chunks or pieces)


def start(
    group: Group,
    op: Op,
    like: Tensor,
    splits: Sequence[int],
    width: int,
    work: Callable[[Transport, Call], Pending[_Result]],
    details: str = "",
) -> Pending[_Result]:
    # Both passes make the same calls. A rank that has left backward must not pair with its peers.
    if torch_compat.in_backward():
        details = f"{details} in backward" if details else "backward"
    return group.start(op, like, splits, width, work, details=details, is_scheduled=True)
