"""Collectives on matrices that are sharded by row. Each starts now, and is waited for later.

All ranks start the same transfers in the same order. Each must be waited for: dropping one fails
the group. `at_once` says that the caller has nothing to do in between.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from tp_layers.kernels.backends.pieces import CopyInto, copying_from
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.transport import Table, Transport
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.runtime.group import Group


def start_all_gather(
    group: Group, shard: Tensor, out: Tensor, splits: Sequence[int], at_once: bool = False
) -> Pending[object]:
    def work(transport: Transport, call: Call) -> Pending[object]:
        return transport.start_gather(call, shard, None, CopyInto(out), at_once)

    return _start(group, at_once, Op.ALL_GATHER, out, splits, work)


def start_reduce_scatter(
    group: Group, terms: Tensor, out: Tensor, splits: Sequence[int], at_once: bool = False
) -> Pending[object]:
    def work(transport: Transport, call: Call) -> Pending[object]:
        return transport.start_reduce_scatter(call, copying_from(terms), out, None, at_once)

    return _start(group, at_once, Op.REDUCE_SCATTER, out, splits, work)


def start_all_reduce(
    group: Group, terms: Tensor, out: Tensor, at_once: bool = False
) -> Pending[object]:
    def work(transport: Transport, call: Call) -> Pending[object]:
        return transport.start_all_reduce(call, copying_from(terms), out, None, at_once)

    return _start(group, at_once, Op.ALL_REDUCE, out, group.shares(len(out)), work)


def start_all_to_all(
    group: Group, sent: Tensor, out: Tensor, rows: Table, at_once: bool = False
) -> Pending[object]:
    """rows[sender][receiver] travel between each two ranks."""

    def work(transport: Transport, call: Call) -> Pending[object]:
        return transport.start_all_to_all(call, rows, sent, out, at_once)

    splits = [sum(row) for row in rows]
    counts = f"rows {[list(row) for row in rows]}"
    return _start(group, at_once, Op.ALL_TO_ALL, out, splits, work, counts)


def _start(
    group: Group,
    at_once: bool,
    op: Op,
    out: Tensor,
    splits: Sequence[int],
    work: Callable[[Transport, Call], Pending[object]],
    details: str = "",
) -> Pending[object]:
    if not at_once:
        return group.start(op, out, splits, out.shape[1], work, details=details)
    # Keeping track of an open transfer would be a third of a small one's time.
    group.run(op, out, splits, out.shape[1], lambda *call: work(*call).wait(), details=details)
    return DONE


def able(transport: Transport, call: Call) -> Transport:
    """For one of many transfers within a call, which the call's transport may still decline."""
    if transport.why_declined(call):
        return ReferenceBackend(transport.wire, transport.device)
    return transport
