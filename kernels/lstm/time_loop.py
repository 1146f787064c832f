"""The LSTM's time loop, forward and backward, on any number of ranks.

T steps, batch B. A rank owns U of the H cell units and its share of the P outputs (P = H without
a projection). At each step it gathers h into its recurrent matmul, multiplying its own block
while the others travel; on the way back it reduce-scatters δh, computing its own block last.
A large batch runs as two halves in turn, so that one computes while the other's state travels.
Where nothing is gained by hiding a step's transfer, CPUs run native_loop.py instead.

    w_hh [4U, P]   w_hr [P, U]   gates [T, B, 4U]   tanh_c [T, B, U]
    h [T + 1, B, P] and c [T + 1, B, U]: the initial state and every step's, in time order
    padded: None, or bool [T, B, 1] or, on one rank, [T, B, H]

A padded step needs no case in the cell: with i = o = 0 and f = 1, c and δc pass through and the
gates' gradients vanish. Only h and δh are carried over here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels import settings
from tp_layers.kernels.backends.transport import Transport
from tp_layers.kernels.columns import Columns
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.compute.gemm import Weight, accumulation_dtype
from tp_layers.kernels.lstm import cell, native_loop
from tp_layers.kernels.runtime.group import ALONE, Group

# Halves double the messages and launches, and each reads the whole weight. So a half needs this
# many rows, and a matmul of this many multiplications, which is about 0.1 ms.
_HALF_ROWS = 16
_HALF_WORK_ON_CPU, _HALF_WORK_ON_ACCELERATOR = 4 * 10**6, 3 * 10**10
_GATHER = Op.LSTM_ALL_GATHER_MATMUL
_SCATTER = Op.LSTM_MATMUL_REDUCE_SCATTER


class Trace(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    h: Tensor
    c: Tensor
    gates: Tensor
    tanh_c: Tensor

    @classmethod
    def around(cls, gates: Tensor, outputs: int) -> "Trace":
        """Empty, but for the given `gates`."""
        steps, batch, units = *gates.shape[:2], gates.shape[2] // 4
        h, c = (gates.new_empty(steps + 1, batch, width) for width in (outputs, units))
        return cls(h, c, gates, gates.new_empty(steps, batch, units))


def before(states: Tensor, reverse: bool) -> Tensor:
    """[T + 1, ...] -> the state that each step starts from."""
    return states[1:] if reverse else states[:-1]


def after(states: Tensor, reverse: bool) -> Tensor:
    return before(states, not reverse)


def freeze_padded(gates: Tensor, padded: Tensor, forget: int, closed: float, opened: float) -> None:
    """Sets the gates at padded steps so that the cell passes through."""
    for gate, value in zip(
        cell.split_gates(gates, forget), (closed, opened, 0, closed), strict=True
    ):
        gate.masked_fill_(padded, value)


class TimeLoop(NamedTuple):
    """One direction of one layer. With peers, it runs inside the call that chose `transport`."""

    w_hh: Tensor
    w_hr: Tensor | None
    padded: Tensor | None
    forget: int
    reverse: bool
    group: Group = ALONE
    transport: Transport | None = None

    def forward(self, projected: Tensor, h0: Tensor, c0: Tensor, trace: Trace) -> Tensor:
        """Fills `trace`, whose gates may be `projected`. Returns the final c, in fp32 at least."""
        (h, c, gates, tanh_c), (w_hh, w_hr, padded, forget, reverse, group, _) = trace, self
        (steps, batch, _), wide = gates.shape, accumulation_dtype(gates.dtype)
        if projected is not gates and (padded is not None or not projected.is_contiguous()):
            projected = gates.copy_(projected)
        if padded is not None:
            freeze_padded(projected, padded, forget, -math.inf, math.inf)
        c[-1 if reverse else 0] = c0
        states = c0.to(wide, memory_format=torch.contiguous_format, copy=True)
        h[-1 if reverse else 0] = h0
        if self._ran_natively(_GATHER, gates, c, tanh_c, states, projected, h):
            return states
        gather, scatter = self._columns()
        weights = _packed([w_hh[:, block].T for block in gather.blocks], gates)
        projections = [] if w_hr is None else _packed([w_hr[b].T for b in scatter.blocks], gates)

        def run(rows: slice) -> Iterator[Pending[object]]:
            def by_step(tensor: Tensor) -> Sequence[Tensor]:
                return tensor[:, rows].unbind()[:: -1 if reverse else 1]

            hs, state = by_step(h), states[rows]
            masks = None if padded is None else by_step(padded)
            recurrent = state.new_empty(len(state), gates.shape[2])
            cell_h = c.new_empty(state.shape)
            # This rank's block of h: two buffers in turn, or on one rank h itself.
            first = h0[rows, group.own(h.shape[2])]
            pair = [h.new_empty(first.shape) for _ in range(2)]
            own = hs if group.size == 1 else pair * (steps // 2 + 1)
            own[0].copy_(first)
            each = zip(*map(by_step, (projected, gates, after(c, reverse), tanh_c)), strict=True)
            for t, (input, gates_t, c_t, tanh_c_t) in enumerate(each):
                yield gather.start_gather(own[t], hs[t], weights, recurrent)
                output = cell_h if projections else own[t + 1]
                cell.step(input, recurrent, state, gates_t, c_t, tanh_c_t, output, forget)
                if projections:
                    yield scatter.start_reduce_scatter(cell_h, projections, own[t + 1])
                if masks is not None:
                    torch.where(masks[t], own[t], own[t + 1], out=own[t + 1])
            yield gather.start_gather(own[steps], hs[steps])

        self._in_turn(run, batch)
        return states

    def backward(
        self,
        gates: Tensor,
        c: Tensor,
        tanh_c: Tensor,
        dy: Tensor,
        dh: Tensor,
        dc: Tensor,
        dgates: Tensor,
        dh_whole: Tensor,
    ) -> None:
        """Takes dh and dc, this rank's blocks in fp32 at least, from the final state to the first.

        dy [T, B, own P] is zero at padded steps. With a projection, dh_whole [T, B, P] receives
        each step's δh, from which w_hr's gradient follows; without one it is not touched.
        """
        # The native cell reads them by address, and saved-tensor hooks may return other layouts.
        gates, c, tanh_c, dy = (t.resolve_neg().contiguous() for t in (gates, c, tanh_c, dy))
        if self._ran_natively(_SCATTER, gates, c, tanh_c, dc, dy, dgates, dh):
            return
        w_hh, w_hr, padded, forget, reverse, *_ = self
        gather, scatter = self._columns()
        weights = _packed([w_hh[:, block] for block in scatter.blocks], gates)
        projections = [] if w_hr is None else _packed([w_hr[b] for b in gather.blocks], gates)

        def run(rows: slice) -> Iterator[Pending[object]]:
            def by_step(tensor: Tensor) -> Sequence[Tensor]:
                return tensor[:, rows].unbind()[:: 1 if reverse else -1]

            own_dh, own_dc, cs = dh[rows], dc[rows], by_step(c)
            masks = None if padded is None else by_step(padded)
            wholes = by_step(dh_whole) if projections else ()
            dcell_h = torch.empty_like(own_dc)
            steps = zip(*map(by_step, (gates, tanh_c, dy, dgates)), strict=True)
            for t, (gates_t, tanh_c_t, dy_t, dgates_t) in enumerate(steps):
                carried = None if masks is None else torch.where(masks[t], own_dh, 0)
                incoming: tuple[Tensor, Tensor | None] = own_dh, dy_t
                if projections:
                    total = own_dh + dy_t
                    total = total if masks is None else total.masked_fill_(masks[t], 0)
                    yield gather.start_gather(total.to(dy.dtype), wholes[t], projections, dcell_h)
                    incoming = dcell_h, None
                saved = gates_t, cs[t + 1], cs[t], tanh_c_t
                cell.step_grad(*saved, *incoming, own_dc, dgates_t, forget)
                yield scatter.start_reduce_scatter(dgates_t, weights, own_dh)
                if carried is not None:
                    own_dh += carried

        self._in_turn(run, gates.shape[1])

    def _ran_natively(self, op: Op, *tensors: Tensor) -> bool:
        w_hh, w_hr, padded, forget, reverse, _, transport = self
        steps, batch, _ = tensors[0].shape
        if w_hr is not None or (padded is not None and padded.shape[2] > 1):
            return False
        if self._takes_halves(batch // 2):
            return False
        return native_loop.serves(op, transport, w_hh, steps, batch) and native_loop.ran(
            op, transport, w_hh, padded, forget, reverse, tensors
        )

    def _columns(self) -> list[Columns]:
        ops = _GATHER, _SCATTER
        return [Columns(self.group, self.w_hh.shape[1], op, self.transport) for op in ops]

    def _in_turn(self, run: Callable[[slice], Iterator[Pending[object]]], batch: int) -> None:
        """Each part of the batch runs until it has started a transfer, and then the next does."""
        cut = batch // 2
        halves = self._takes_halves(cut)
        parts = [run(slice(cut)), run(slice(cut, None))] if halves else [run(slice(None))]
        started: list[Pending[object] | None] = [DONE] * len(parts)
        while started[-1] is not None:
            for index, (part, pending) in enumerate(zip(parts, started, strict=True)):
                if pending is not None:
                    pending.wait()
                    started[index] = next(part, None)

    def _takes_halves(self, rows: int) -> bool:
        """It rests on nothing that differs between ranks, as their numbers of units may."""
        if self.transport is None or not self.transport.overlaps or not rows:
            return False
        if (chunks := self.group.chunks or settings.chunks()) is not None:
            return chunks > 1
        work = rows * 4 * self.w_hh.shape[1] ** 2 // self.group.size
        least = _HALF_WORK_ON_CPU if self.w_hh.is_cpu else _HALF_WORK_ON_ACCELERATOR
        return rows >= _HALF_ROWS and work >= least


def _packed(blocks: list[Tensor], gates: Tensor) -> list[Weight]:
    return [Weight(block, gates.shape[0] * gates.shape[1], own_memory=True) for block in blocks]
