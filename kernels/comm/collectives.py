"""torch's own collectives on matrices whose rows are sharded, evenly or not.

Each function starts the collective, and its Pending gives the output.
`at_once` says that the caller has nothing to do in between. An accelerator then runs the collective
on the current stream, which saves two waits between streams.

A compressed call sends packed rows. No collective can add those, so the terms of a sum go straight
to the rank that adds them, and not around a ring that would round them at every hop.
"""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import SMALL_ROWS, Call
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.comm.wire import Wire

_Collective = Callable[..., dist.Work]  # takes its output first

_TINY_BYTES = 256 << 10  # these take less time than starting a second collective

# torch 2.13 renamed both, and warns about the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def all_gather(
    wire: Wire, call: Call, shard: Tensor, out: Tensor, at_once: bool = False
) -> Pending[Tensor]:
    """shard [this rank's rows, width] -> out [all rows, width]"""
    if call.compress:  # this rank's own rows are rounded too, so that all ranks see the same
        packed = codec.new_packed(out, len(out))
        arriving = all_gather(wire, codec.on_the_wire(call), codec.pack(shard), packed, at_once)
        return arriving.then(lambda _: codec.unpack(packed, out))
    if call.is_even:
        return _start(wire, call, all_gather_single, (out, shard.contiguous()), at_once)
    padded = shard.new_zeros(wire.size, max(call.splits), call.width)
    padded[wire.rank, : len(shard)] = shard
    tensors = padded.flatten(0, 1), padded[wire.rank]
    shards = [padded[rank, :rows] for rank, rows in enumerate(call.splits)]
    arriving = _start(wire, call, all_gather_single, tensors, at_once)
    return arriving.then(lambda _: torch.cat(shards, out=out))


def reduce_scatter(
    wire: Wire, call: Call, terms: Tensor, out: Tensor, at_once: bool = False
) -> Pending[Tensor]:
    """terms [all rows, width], which it may overwrite -> out [this rank's rows, width]"""
    if call.compress:
        return _reduce_scatter_packed(wire, call, terms, out, at_once)
    if call.is_even:
        return _start(wire, call, reduce_scatter_single, (out, terms), at_once)
    own = terms.split(list(call.splits))[wire.rank]
    return all_reduce(wire, call, terms, at_once).then(lambda _: out.copy_(own))


def all_reduce(wire: Wire, call: Call, terms: Tensor, at_once: bool = False) -> Pending[Tensor]:
    """In place."""
    if call.compress:
        return _all_reduce_packed(wire, call, terms, at_once)
    return _start(wire, call, dist.all_reduce, (terms,), at_once)


def all_to_all(
    wire: Wire,
    call: Call,
    sent: Tensor,
    out: Tensor,
    sends: Sequence[int],  # the rows for each rank
    receives: Sequence[int],
    at_once: bool = False,
) -> Pending[Tensor]:
    """As they are: the caller packs them. A rank with nothing to send or receive takes part too."""
    exchange = functools.partial(
        dist.all_to_all_single, output_split_sizes=list(receives), input_split_sizes=list(sends)
    )
    return _launch(wire, call, exchange, (out, sent), at_once)


def _reduce_scatter_packed(
    wire: Wire, call: Call, terms: Tensor, out: Tensor, at_once: bool
) -> Pending[Tensor]:
    if not len(terms):
        return Pending.done(out)
    rank = wire.rank
    size = wire.size
    rows = len(out)
    per_host = _ranks_per_host(wire, out.device)
    if not call.is_even or per_host in (1, size):
        shares = [rows] * size if call.is_even else call.splits
        return _sum_among(wire, call, dict(enumerate(shares)), terms, out, at_once)
    # Each host adds up its terms first, so that only one sum for each rank crosses the network.
    hosts = size // per_host
    place = rank % per_host
    neighbours = dict.fromkeys(range(rank - place, rank - place + per_host), hosts * rows)
    by_place = terms.unflatten(0, (hosts, per_host, rows)).transpose(0, 1).flatten(0, 2)
    sums = out.new_empty(hosts * rows, call.width)
    _sum_among(wire, call, neighbours, by_place, sums, at_once=True).wait()
    relays = dict.fromkeys(range(place, size, per_host), rows)
    return _sum_among(wire, call, relays, sums, out, at_once)


def _ranks_per_host(wire: Wire, device: torch.device) -> int:
    """If all hosts have equally many, in a row. Else 1."""
    if is_capturing(device) and not wire.knows_hosts:
        return 1
    count = wire.hosts.count(0)
    is_regular = wire.hosts == [rank - rank % count for rank in range(wire.size)]
    return count if is_regular and wire.size % count == 0 else 1


def _sum_among(
    wire: Wire, call: Call, shares: dict[int, int], terms: Tensor, out: Tensor, at_once: bool
) -> Pending[Tensor]:
    """A reduce-scatter among the ranks that `shares` gives the rows of. All others make one too."""
    peers = [rank in shares and rank != wire.rank for rank in range(wire.size)]
    sends = [shares[rank] if is_peer else 0 for rank, is_peer in enumerate(peers)]
    receives = [len(out) * is_peer for is_peer in peers]
    start = sum(sends[: wire.rank])
    before, own, after = terms.tensor_split([start, start + len(out)])
    leaving = codec.new_packed(out, sum(sends))
    theirs = codec.new_packed(out, sum(peers), len(out))
    codec.pack(before, leaving[:start])
    codec.pack(after, leaving[start:])
    arriving = all_to_all(wire, call, leaving, theirs.flatten(0, 1), sends, receives, at_once)
    return arriving.then(lambda _: codec.unpack_sum(theirs, out, own, None))


def _all_reduce_packed(wire: Wire, call: Call, terms: Tensor, at_once: bool) -> Pending[Tensor]:
    if wire.size == 2 or (len(terms) < SMALL_ROWS and wire.size * terms.numel() <= _TINY_BYTES):
        # One shot: every rank adds all terms, its own rounded too, in the same order.
        whole = codec.on_the_wire(call)._replace(splits=(len(terms),) * wire.size)
        packed = codec.new_packed(terms, wire.size, len(terms))
        arriving = all_gather(wire, whole, codec.pack(terms), packed.flatten(0, 1), at_once)
        return arriving.then(lambda _: codec.unpack_sum(packed, terms, None, None))
    call = call._replace(splits=tuple(split_sizes(len(terms), wire.size)))
    own = terms.split(list(call.splits))[wire.rank]
    summing = _reduce_scatter_packed(wire, call, terms, own, at_once)
    sharing = wire.deferred(lambda: all_gather(wire, call, summing.wait(), terms, at_once))
    return sharing.then(Pending.wait)


def _start(
    wire: Wire, call: Call, collective: _Collective, tensors: tuple[Tensor, ...], at_once: bool
) -> Pending[Tensor]:
    """For a collective that is empty on all ranks or on none."""
    if not any(tensor.numel() for tensor in tensors):
        return Pending.done(tensors[0])
    return _launch(wire, call, collective, tensors, at_once)


def _launch(
    wire: Wire, call: Call, collective: _Collective, tensors: tuple[Tensor, ...], at_once: bool
) -> Pending[Tensor]:
    out = tensors[0]
    wire.prepare_launch()
    if at_once and not out.is_cpu:  # a CPU always waits through `wire`, which Ctrl-C can interrupt
        collective(*tensors, group=wire.group)
        return Pending.done(out)
    work = collective(*tensors, group=wire.group, async_op=True)
    # gloo's reduce-scatter finishes only inside its wait, which takes no timeout.
    polled = collective is not reduce_scatter_single
    return wire.track(call.op, work, tensors, polled).then(lambda _: out)
