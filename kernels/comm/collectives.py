"""torch's own collectives on matrices whose rows are sharded, evenly or not.

Each function starts the collective, and returns a function that waits for it and gives the result.
`at_once` says that the caller has nothing to do in between. An accelerator then runs the collective
on the current stream, which saves two waits between streams.

A compressed call sends packed rows. No collective can add those, so the terms of a sum go straight
to the rank that adds them, and not around a ring that would round them at every hop.
"""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import SMALL_ROWS, Call
from tp_layers.kernels.comm.capture import is_capturing
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.comm.wire import Wire

Pending = Callable[[], Tensor]

_TINY_BYTES = 256 << 10  # these take less time than starting a second collective

# torch 2.13 renamed both, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(
    wire: Wire, call: Call, shard: Tensor, out: Tensor, at_once: bool = False
) -> Pending:
    """shard [this rank's rows, width] -> out [all rows, width]"""
    if call.compress:  # this rank's own rows are rounded too, so that all ranks see the same
        packed = codec.pack(shard), codec.new_packed(out, len(out))
        arrived = all_gather(wire, codec.on_the_wire(call), *packed, at_once)
        return lambda: codec.unpack(arrived(), out)
    if call.is_even:
        return _start(wire, call, all_gather_single, (out, shard.contiguous()), at_once)
    padded = shard.new_zeros(wire.size, max(call.splits), call.width)
    padded[wire.rank, : len(shard)] = shard
    wait = _start(wire, call, all_gather_single, (padded.flatten(0, 1), padded[wire.rank]), at_once)

    def without_padding() -> Tensor:
        wait()
        return torch.cat([padded[rank, :rows] for rank, rows in enumerate(call.splits)], out=out)

    return without_padding


def reduce_scatter(
    wire: Wire, call: Call, terms: Tensor, out: Tensor, at_once: bool = False
) -> Pending:
    """terms [all rows, width], which it may overwrite -> out [this rank's rows, width]"""
    if call.compress:
        return _reduce_scatter_packed(wire, call, terms, out, at_once)
    if call.is_even:
        return _start(wire, call, reduce_scatter_single, (out, terms), at_once)
    total = all_reduce(wire, call, terms, at_once)
    return lambda: out.copy_(total().split(list(call.splits))[wire.rank])


def all_reduce(wire: Wire, call: Call, terms: Tensor, at_once: bool = False) -> Pending:
    """In place."""
    if call.compress:
        return _all_reduce_packed(wire, call, terms, at_once)
    return _start(wire, call, dist.all_reduce, (terms,), at_once)


def _reduce_scatter_packed(
    wire: Wire, call: Call, terms: Tensor, out: Tensor, at_once: bool
) -> Pending:
    if not len(terms):
        return lambda: out
    rank, size, rows = wire.rank, wire.size, len(out)
    per_host = _ranks_per_host(wire, out.device)
    if not call.is_even or per_host in (1, size):
        shares = [rows] * size if call.is_even else call.splits
        return _sum_among(wire, call, dict(enumerate(shares)), terms, out, at_once)
    # Each host adds up its terms first, so that only one sum for each rank crosses the network.
    hosts, place = size // per_host, rank % per_host
    neighbours = dict.fromkeys(range(rank - place, rank - place + per_host), hosts * rows)
    by_place = terms.unflatten(0, (hosts, per_host, rows)).transpose(0, 1).flatten(0, 2)
    sums = _sum_among(
        wire, call, neighbours, by_place, out.new_empty(hosts * rows, call.width), True
    )
    return _sum_among(
        wire, call, dict.fromkeys(range(place, size, per_host), rows), sums(), out, at_once
    )


def _ranks_per_host(wire: Wire, device: torch.device) -> int:
    """If all hosts have equally many, in a row. Else 1."""
    if is_capturing(device) and not wire.knows_hosts:
        return 1
    count = wire.hosts.count(0)
    is_regular = wire.hosts == [rank - rank % count for rank in range(wire.size)]
    return count if is_regular and wire.size % count == 0 else 1


def _sum_among(
    wire: Wire, call: Call, shares: dict[int, int], terms: Tensor, out: Tensor, at_once: bool
) -> Pending:
    """A reduce-scatter among the ranks that `shares` gives the rows of. All others make one too."""
    peers = [rank in shares and rank != wire.rank for rank in range(wire.size)]
    sends = [shares[rank] if is_peer else 0 for rank, is_peer in enumerate(peers)]
    receives, start = [len(out) * is_peer for is_peer in peers], sum(sends[: wire.rank])
    before, own, after = terms.tensor_split([start, start + len(out)])
    leaving, arriving = (codec.new_packed(out, sum(rows)) for rows in (sends, receives))
    codec.pack(before, leaving[:start])
    codec.pack(after, leaving[start:])
    exchange = functools.partial(
        dist.all_to_all_single, output_split_sizes=receives, input_split_sizes=sends
    )
    arrived = _start(wire, call, exchange, (arriving, leaving), at_once)
    return lambda: codec.unpack_sum(arrived().unflatten(0, (sum(peers), len(out))), out, own, None)


def _all_reduce_packed(wire: Wire, call: Call, terms: Tensor, at_once: bool) -> Pending:
    if wire.size == 2 or (len(terms) < SMALL_ROWS and wire.size * terms.numel() <= _TINY_BYTES):
        # One journey: every rank adds all terms, its own rounded too, in the same order.
        whole = codec.on_the_wire(call)._replace(splits=(len(terms),) * wire.size)
        packed = codec.new_packed(terms, wire.size, len(terms))
        arrived = all_gather(wire, whole, codec.pack(terms), packed.flatten(0, 1), at_once)
        return lambda: codec.unpack_sum(arrived().view_as(packed), terms, None, None)
    call = call._replace(splits=tuple(split_sizes(len(terms), wire.size)))
    own = terms.split(list(call.splits))[wire.rank]
    summed = _reduce_scatter_packed(wire, call, terms, own, at_once)
    return lambda: all_gather(wire, call, summed(), terms, at_once=True)()


def _start(
    wire: Wire,
    call: Call,
    collective: Callable[..., dist.Work],
    tensors: tuple[Tensor, ...],  # the output first
    at_once: bool,
) -> Pending:
    out = tensors[0]
    if not any(tensor.numel() for tensor in tensors):
        return lambda: out
    if at_once and not out.is_cpu:  # a CPU always waits through `wire`, which Ctrl-C can interrupt
        collective(*tensors, group=wire.group)
        return lambda: out
    work = collective(*tensors, group=wire.group, async_op=True)
    # gloo's reduce-scatter finishes only inside its wait, which takes no timeout.
    transfer = wire.track(call.op, work, tensors, polled=collective is not reduce_scatter_single)

    def wait() -> Tensor:
        transfer.wait()
        return out

    return wait
