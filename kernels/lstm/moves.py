"""What the LSTM sends when it gathers its weights. Each function starts one transfer, and returns
a function that waits for it and gives the result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tp_layers.kernels.backends.pieces import copying_into
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.lstm.exchange import Exchange, Wait

_Result = TypeVar("_Result")
Pending = Callable[[], _Result]


def then(wait: Callable[[], object], result: Callable[[], _Result]) -> Pending[_Result]:
    """It may be called again, and lets go of the transfer's buffers the first time."""
    steps: list[Callable[[], Any]] = [wait, result]

    @functools.cache
    def pending() -> _Result:
        steps.pop(0)()
        return steps.pop()()

    return pending


def gather_rows(exchange: Exchange, shard: Tensor, splits: Sequence[int]) -> Pending[Tensor]:
    whole = shard.new_empty(sum(splits), shard.shape[1])
    call = Call(Op.ALL_GATHER, shard.dtype, tuple(splits), shard.shape[1])
    return then(exchange.gather(call, shard, copying_into(whole)), lambda: whole)


# Several tensors [a, n, b] that are sharded by their middle dimension travel as one matrix. Its row
# u holds every tensor's [:, u, :], so a rank's shard is a run of rows, whatever the shapes.


def gather_middle(exchange: Exchange, shards: list[Tensor], wholes: list[Tensor]) -> Wait:
    rows = shards[0].new_empty(shards[0].shape[1], _width(shards))
    _copy_to_rows(shards, rows, 0)

    def consume(piece: Tensor, start: int) -> None:
        _copy_from_rows(wholes, piece, start)

    return exchange.gather(_call(exchange, Op.ALL_GATHER, wholes), rows, consume)


def reduce_middle(exchange: Exchange, terms: list[Tensor], shards: list[Tensor]) -> Pending[None]:
    rows = shards[0].new_empty(shards[0].shape[1], _width(shards))
    call = _call(exchange, Op.REDUCE_SCATTER, terms)
    wait = exchange.reduce_scatter(call, functools.partial(_copy_to_rows, terms), rows)
    return then(wait, lambda: _copy_from_rows(shards, rows, 0))


def _width(tensors: list[Tensor]) -> int:
    return sum(tensor.shape[0] * tensor.shape[2] for tensor in tensors)


def _call(exchange: Exchange, op: Op, wholes: list[Tensor]) -> Call:
    splits = split_sizes(wholes[0].shape[1], exchange.wire.size)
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


def to_batch_shard(exchange: Exchange, x: Tensor, steps: int) -> Pending[Tensor]:
    """[own steps, batch, features] -> [steps, own batch, features]"""
    (_, batch, features), (rank, size) = x.shape, (exchange.wire.rank, exchange.wire.size)
    times, shares = split_sizes(steps, size), split_sizes(batch, size)
    if batch % size:
        sent = torch.cat([part.flatten(0, 1) for part in x.split(shares, 1)])
    else:
        sent = x.unflatten(1, (size, shares[0])).transpose(0, 1).contiguous().flatten(0, 2)
    out = x.new_empty(steps, shares[rank], features)
    rows = [[time * share for share in shares] for time in times]
    return then(exchange.all_to_all(rows, sent, out.flatten(0, 1)), lambda: out)


def to_sequence_shard(exchange: Exchange, y: Tensor, batch: int) -> Pending[Tensor]:
    """[steps, own batch, features] -> [own steps, batch, features]"""
    (steps, _, features), (rank, size) = y.shape, (exchange.wire.rank, exchange.wire.size)
    times, shares = split_sizes(steps, size), split_sizes(batch, size)
    arrived = y.new_empty(times[rank] * batch, features)
    rows = [[time * share for time in times] for share in shares]

    def side_by_side() -> Tensor:
        parts = zip(arrived.split([row[rank] for row in rows]), shares, strict=True)
        return torch.cat([part.view(times[rank], share, features) for part, share in parts], 1)

    return then(exchange.all_to_all(rows, y.contiguous().flatten(0, 1), arrived), side_by_side)
