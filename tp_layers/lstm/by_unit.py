"""The recurrence of the route "units". Its shapes and schedule are in kernels/lstm/time_loop.py."""

from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import first_order_only
from tp_layers.collectives import gather_columns, gather_rows, own_columns, own_rows
from tp_layers.kernels import ops, settings, torch_compat
from tp_layers.kernels.lstm import recurrence
from tp_layers.kernels.lstm.backward import Gradients, through_time
from tp_layers.kernels.lstm.cell import TORCH_ORDER
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace, after, before
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule.backlog import Job, backlog_of
from tp_layers.schedule.choice import is_watched, may_defer, why_not_eager


def deferral(w_hh: Tensor, group: Group) -> Tensor | None:
    """For `Recurrence`, if δW_hh may wait. Call it before the input's projection: its node then
    runs after that one's, which does the queued GEMM while δX travels."""
    wants = group.size > 1 and w_hh.requires_grad and torch.is_grad_enabled()
    return _RecurrentWeight.apply(w_hh, group) if wants and may_defer(group, w_hh) else None


class _RecurrentWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w_hh: Tensor, group: Group) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.group = group
        return w_hh.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, None]:
        backlog = backlog_of(ctx.group)
        backlog.complete(ctx)
        return backlog.kept.pop(ctx, None), None


class Recurrence(torch.autograd.Function):
    """One direction of one layer after its input projection, for this rank's units.

    Returns y (this rank's steps, with sequence parallelism), and the whole h_n and c_n. h0 and c0
    are whole too. Every rank has seen all of h by the end, so y costs no exchange. It may
    overwrite `projected`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projected: Tensor,
        w_hh: Tensor,
        w_hr: Tensor | None,
        h0: Tensor,
        c0: Tensor,
        deferred: Tensor | None,
        padded: Tensor | None,
        reverse: bool,
        group: Group,
        sequence_parallel: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        hidden = c0.shape[1]
        own_c0 = c0[:, group.own(hidden)]
        # A selective checkpoint may keep `projected` for its second run.
        is_ours = why_not_eager([projected]) is None and not is_watched()
        inputs = projected, w_hh, w_hr, h0, own_c0, padded
        trace = recurrence.run(*inputs, TORCH_ORDER, reverse, group.name, in_place=is_ours)
        saved_h = before(trace.h, reverse)
        if _shards_h(group):
            saved_h = own_rows(saved_h, group, projected.shape[0])
        ctx.save_for_backward(w_hh, w_hr, padded, saved_h, *trace[1:])
        ctx.reverse = reverse
        ctx.group = group
        ctx.sequence_parallel = sequence_parallel
        ctx.owner = None if deferred is None else deferred.grad_fn

        steps = group.own(projected.shape[0]) if sequence_parallel else slice(None)
        h = after(trace.h, reverse)[steps]
        y = h.clone() if padded is None else h.masked_fill(padded[steps], 0)
        last = 0 if reverse else -1
        return y, trace.h[last].clone(), gather_columns(trace.c[last], group, hidden)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dh_n: Tensor, dc_n: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        w_hh, w_hr, padded, *saved = ctx.saved_tensors
        trace = Trace(*saved)
        group = ctx.group
        needs = ctx.needs_input_grad
        steps = trace.gates.shape[0]
        outputs = dh_n.shape[1]
        hidden = dc_n.shape[1]

        if ctx.sequence_parallel:
            dy = _by_unit(dy, group, steps)
        else:
            dy = own_columns(dy, group, outputs)
        finals = dh_n[:, group.own(outputs)], dc_n[:, group.own(hidden)]
        loop = TimeLoop(w_hh, w_hr, padded, TORCH_ORDER, ctx.reverse, group)
        grads = through_time(loop, trace, dy, *finals, recurrence.run_backward)

        dw_hh = dw_hr = None
        if needs[1]:
            h = gather_rows(trace.h, group, steps) if _shards_h(group) else trace.h
            if ctx.owner is None:
                dw_hh = grads.of_weight(h)
            elif torch_compat.will_execute(ctx.owner):
                _defer(ctx.owner, group, grads, h)
        if w_hr is not None and needs[2]:
            dw_hr = grads.of_projection(trace, TORCH_ORDER)
        dh0 = gather_columns(grads.h0.to(dy.dtype), group, outputs) if needs[3] else None
        dc0 = gather_columns(grads.c0.to(dy.dtype), group, hidden) if needs[4] else None
        return grads.gates, dw_hh, dw_hr, dh0, dc0, None, None, None, None, None


def _shards_h(group: Group) -> bool:
    """Whether to save only a share of h. On two ranks that would save a ninth, for one gather."""
    return group.size > 2


def _by_unit(dy: Tensor, group: Group, steps: int) -> Tensor:
    """[own steps, B, P] -> [steps, B, own P]"""
    _, batch, outputs = dy.shape
    if group.size == 1 or not dy.is_cpu:  # an all-to-all would make NCCL hold GiBs for its channels
        return own_columns(gather_rows(dy, group, steps), group, outputs)
    widths = group.shares(outputs)
    sent = torch.cat([block.flatten() for block in dy.split(widths, 2)])
    own = dy.new_empty(steps, batch, widths[group.rank])
    counts = [rows * batch * width for rows in group.shares(steps) for width in widths]
    ops.all_to_all(sent[:, None], own.view(-1, 1), counts, group.name)
    return own


def _defer(owner: Any, group: Group, grads: Gradients, h: Tensor) -> None:
    backlog = backlog_of(group)
    kept = backlog.kept

    def run() -> None:
        kept[owner] = grads.of_weight(h)

    job = Job(owner, run, grads.gates.numel() * h.shape[2], grads.gates.nbytes + h.nbytes, 0)
    backlog.defer([job], settings.schedule_bytes())
