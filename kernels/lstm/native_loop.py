"""A pass of the time loop in native code, without the GIL.

Alone or in shared memory it is one call. Between hosts it returns after each step, for one message
to each peer. The Python loop in time_loop.py serves all else, and is the oracle in tests.
"""

import weakref
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tp_layers.kernels.backends.transport import Lockstep, Transport, Turns
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.peers import POLL_SECONDS
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.compute import gemm, native

_MOST_UNITS = 1 << 16  # so that some rows of gates fit a thread's scratch
_MANY_ROWS = 1 << 10
_votes = weakref.WeakKeyDictionary[object, dict[torch.dtype, bool]]()  # by wire


def serves(op: Op, transport: Transport | None, w_hh: Tensor, steps: int, batch: int) -> bool:
    """All ranks give the same answer. A single step would not repay the packing."""
    ranks = 1 if transport is None else transport.wire.size
    if not w_hh.is_cpu or steps < 2 or not batch or not ranks <= w_hh.shape[1] <= _MOST_UNITS:
        return False
    if transport is None or ranks == 1:
        return gemm.takes_native_route(w_hh, steps * batch)
    votes = _votes.setdefault(transport.wire, {})
    if w_hh.dtype not in votes:  # hosts may differ in their CPUs, or lack the extension
        own = gemm.is_native_faster(w_hh.dtype, _MANY_ROWS)
        votes[w_hh.dtype] = all(transport.wire.exchange(op, own))
    return votes[w_hh.dtype]


def ran(
    op: Op,
    transport: Transport | None,
    w_hh: Tensor,
    padded: Tensor | None,
    forget: int,
    reverse: bool,
    tensors: Sequence[Tensor],
) -> bool:
    """False, with nothing done, if the transport declines.

    `tensors` are contiguous. They are gates, c and tanh_c, and then in forward the carried c,
    projected and h, and in backward δc, δy, δgates and δh.
    """
    assert all(tensor.is_contiguous() for tensor in tensors)
    steps, batch, _ = tensors[0].shape
    is_forward = op is Op.LSTM_ALL_GATHER_MATMUL
    weight = w_hh.resolve_neg()
    weight = weight if 1 in weight.stride() else weight.contiguous()
    padded = None if padded is None else padded.contiguous()
    slot_bytes = 4 * batch * weight.shape[1]

    def work(lockstep: Lockstep) -> None:
        lib = native.lib
        one_gate = weight[: len(weight) // 4].T
        floats = 4 * lib.packed_size(one_gate) if is_forward else lib.packed_size(weight)
        packed = weight.new_empty(floats, dtype=torch.float32)
        options = steps, batch, forget, reverse, torch.get_num_threads(), padded
        peers = lockstep.slots, lockstep.rank, len(lockstep.slots), *lockstep.counters, POLL_SECONDS
        run = lib.time_loop if is_forward else lib.time_loop_grad
        turn = 0
        while (turn := run(turn, weight, packed, *options, *peers, *tensors)) <= steps:
            lockstep.wait(turn)

    if transport is None or transport.wire.size == 1:
        work(Lockstep(weight.new_empty(1, 2, slot_bytes, dtype=torch.uint8)))
        return True
    units = split_sizes(weight.shape[1], transport.wire.size)
    starts = [0, *accumulate(units)]

    def span(sender: int, receiver: int) -> slice:
        if is_forward:  # the sender's block of h
            return slice(0, batch * units[sender] * weight.itemsize)
        return slice(4 * batch * starts[receiver], 4 * batch * starts[receiver + 1])

    return transport.in_lockstep(Turns(op, steps, slot_bytes, span), work)
