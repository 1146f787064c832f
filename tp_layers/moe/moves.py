"""The autograd nodes that move tokens: to and from their copies, and between the ranks.

As in schedule/halves.py, a transfer is two nodes that trade places in backward.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import first_order_only
from tp_layers.kernels.backends.transport import Table
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.moe.exchange import start_exchange, transposed
from tp_layers.kernels.moe.picks import Picks
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule.backlog import backlog_of


class Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: Picks) -> Tensor:
        ctx.picks = picks
        return picks.spread(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.picks.collect(grad), None


class Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, picks: Picks) -> Tensor:
        ctx.picks = picks
        return picks.collect(copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.picks.spread(grad), None


@dataclass(eq=False)
class Exchange:
    """Holds forward's transfer. Backward's is in the backlog, under this key."""

    group: Group
    queue: Group  # whose backlog
    op: Op
    rows: Table
    arriving: Pending[list[Tensor]] | None = None


def elements(group: Group, rows: Table, width: int) -> int:
    """This rank's traffic, in the backlog's unit: as a gather's whole matrix, own part included."""
    sent = sum(rows[group.rank])
    received = sum(row[group.rank] for row in rows)
    return max(sent, received) * width * group.size // (group.size - 1)


class Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: Exchange, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.exchange = exchange
        leaving = [part.detach() for part in parts]
        exchange.arriving = start_exchange(exchange.group, exchange.op, leaving, exchange.rows)
        return parts[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backlog = backlog_of(ctx.exchange.queue)
        transfer: Any = backlog.kept.pop(ctx.exchange)
        return None, *backlog.wait(transfer)


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, exchange: Exchange) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        assert exchange.arriving is not None
        parts = exchange.arriving.wait()
        exchange.arriving = None
        return tuple(part.detach() for part in parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        first_order_only()
        exchange = ctx.exchange
        group = exchange.group
        backlog = backlog_of(exchange.queue)
        backlog.before_start(grads[0])
        pending = start_exchange(group, exchange.op, grads, transposed(exchange.rows))
        traffic = elements(group, exchange.rows, grads[0].shape[1])
        backlog.kept[exchange] = backlog.started(pending, traffic)
        return None, None
