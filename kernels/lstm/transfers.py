"""What the LSTM sends within one pass, which is one call of the communicator.

So the agreement check, the timeouts and the handling of failures cover all of it.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from tp_layers.kernels.backends.pieces import CopyInto
from tp_layers.kernels.backends.transport import Table, Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.transfers import able


def gather_rows(transport: Transport, shard: Tensor, splits: Sequence[int]) -> Pending[Tensor]:
    whole = shard.new_empty(sum(splits), shard.shape[1])
    call = Call(Op.ALL_GATHER, shard.dtype, tuple(splits), shard.shape[1])
    arriving = able(transport, call).start_gather(call, shard, on_whole=CopyInto(whole))
    return arriving.then(lambda _: whole)


def _all_to_all(transport: Transport, rows: Table, sent: Tensor, out: Tensor) -> Pending[object]:
    call = Call(Op.ALL_TO_ALL, sent.dtype, tuple(map(sum, rows)), sent.shape[1])
    return able(transport, call).start_all_to_all(call, rows, sent, out)


# Several tensors [a, n, b] that are sharded by their middle dimension travel as one matrix. Its row
# u holds every tensor's [:, u, :], so a rank's shard is a run of rows, whatever the shapes.


def gather_middle(
    transport: Transport, shards: list[Tensor], wholes: list[Tensor]
) -> Pending[None]:
    rows = shards[0].new_empty(shards[0].shape[1], _width(shards))
    _copy_to_rows(shards, rows, 0)

    def consume(piece: Tensor, start: int) -> None:
        _copy_from_rows(wholes, piece, start)

    call = _call(transport, Op.ALL_GATHER, wholes)
    return able(transport, call).start_gather(call, rows, consume)


def reduce_middle(transport: Transport, terms: list[Tensor], shards: list[Tensor]) -> Pending[None]:
    rows = shards[0].new_empty(shards[0].shape[1], _width(shards))
    call = _call(transport, Op.REDUCE_SCATTER, terms)
    produce = functools.partial(_copy_to_rows, terms)
    summing = able(transport, call).start_reduce_scatter(call, produce, rows)
    return summing.then(lambda _: _copy_from_rows(shards, rows, 0))


def _width(tensors: list[Tensor]) -> int:
    return sum(tensor.shape[0] * tensor.shape[2] for tensor in tensors)


def _call(transport: Transport, op: Op, wholes: list[Tensor]) -> Call:
    splits = split_sizes(wholes[0].shape[1], transport.wire.size)
    return Call(op, wholes[0].dtype, tuple(splits), _width(wholes))


def _pairs(tensors: list[Tensor], rows: Tensor, start: int) -> list[tuple[Tensor, Tensor]]:
    """Each tensor's part from `start` on, and its place in `rows`."""
    places = rows.split([_width([tensor]) for tensor in tensors], 1)
    return [
        (t.narrow(1, start, len(rows)), place.unflatten(1, t.shape[::2]).transpose(0, 1))
        for t, place in zip(tensors, places, strict=True)
    ]


def _copy_to_rows(tensors: list[Tensor], rows: Tensor, start: int) -> None:
    for part, place in _pairs(tensors, rows, start):
        place.copy_(part)


def _copy_from_rows(tensors: list[Tensor], rows: Tensor, start: int) -> None:
    for part, place in _pairs(tensors, rows, start):
        part.copy_(place)


def to_batch_shard(transport: Transport, x: Tensor, steps: int) -> Pending[Tensor]:
    """[own steps, batch, features] -> [steps, own batch, features]"""
    _, batch, features = x.shape
    rank = transport.wire.rank
    size = transport.wire.size
    times = split_sizes(steps, size)
    shares = split_sizes(batch, size)
    if batch % size:
        sent = torch.cat([part.flatten(0, 1) for part in x.split(shares, 1)])
    else:
        sent = x.unflatten(1, (size, shares[0])).transpose(0, 1).contiguous().flatten(0, 2)
    out = x.new_empty(steps, shares[rank], features)
    rows = [[time * share for share in shares] for time in times]
    return _all_to_all(transport, rows, sent, out.flatten(0, 1)).then(lambda _: out)


def to_sequence_shard(transport: Transport, y: Tensor, batch: int) -> Pending[Tensor]:
    """[steps, own batch, features] -> [own steps, batch, features]"""
    steps, _, features = y.shape
    rank = transport.wire.rank
    times = split_sizes(steps, transport.wire.size)
    shares = split_sizes(batch, transport.wire.size)
    arrived = y.new_empty(times[rank] * batch, features)
    rows = [[time * share for time in times] for share in shares]

    def side_by_side(_: object) -> Tensor:
        parts = zip(arrived.split([row[rank] for row in rows]), shares, strict=True)
        return torch.cat([part.view(times[rank], share, features) for part, share in parts], 1)

    return _all_to_all(transport, rows, y.flatten(0, 1), arrived).then(side_by_side)
