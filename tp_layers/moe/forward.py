"""One forward pass of the routed experts, step by step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tp_layers.kernels import settings
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.moe.exchange import transposed
from tp_layers.kernels.moe.picks import Picks
from tp_layers.kernels.moe.routing import Batches, Routing
from tp_layers.kernels.runtime.group import Group
from tp_layers.moe import moves, order, wgrad
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.matmuls import Batch, Down, Up
from tp_layers.moe.order import Step
from tp_layers.schedule import choice
from tp_layers.schedule.backlog import HELD_MATRICES, backlog_of

_UNCHOSEN = -math.inf  # in a weight's place, so that no mask has to travel


def forward(
    x: Tensor,
    probs: Tensor,
    routing: Routing,
    chunks: int,
    experts: Experts,
    meanwhile: Callable[[], object],
    queue: Group,
) -> Tensor:
    weights = torch.where(routing.chosen, probs.clamp(min=torch.finfo(probs.dtype).min), _UNCHOSEN)
    batches = routing.in_chunks(chunks)
    state = _Forward(x, weights, routing, batches, experts, queue)
    actions: dict[Step, Callable[[int], object]] = {
        Step.DISPATCH: state.dispatch,
        Step.RECEIVE: state.receive,
        Step.UP: state.up,
        Step.DOWN: state.down,
        Step.RETURN: state.send_back,
        Step.COMBINE: state.combine,
        Step.OWN: state.own,
        Step.SHARED: lambda _: meanwhile(),
    }
    one_queue = settings.has_one_queue(x.device.type)
    for step, index in order.steps(len(batches.chunks), len(state.halves), one_queue):
        actions[step](index)
    return state.result()


class _Hidden(NamedTuple):
    """A batch between its two GEMMs."""

    batch: Batch
    features: Tensor  # [picks, features]
    probs: Tensor  # [picks]
    weights: Tensor  # [rows, the batch's experts]


class _Forward:
    """The steps of order.py. Each takes what the one before it has left for that chunk."""

    def __init__(
        self,
        x: Tensor,
        weights: Tensor,
        routing: Routing,
        batches: Batches,
        experts: Experts,
        queue: Group,
    ) -> None:
        self.halves = _halves(batches, routing.placement.run_length)
        self._batches = batches
        self._x = x
        self._routing = routing
        self._experts = experts
        self._queue = queue
        own = routing.placement.experts_of(routing.group.rank)
        self._all_own = range(len(own))
        self._own_weights = weights[:, own.start : own.stop]
        self._most_bytes = None
        if routing.can_overlap and choice.may_defer(routing.group, x):
            self._most_bytes = settings.schedule_bytes() or HELD_MATRICES * _matrix_bytes(
                x, batches, routing.group.rank
            )
        self._calls: dict[int, tuple[Tensor, wgrad.Call, tuple[Tensor, ...]]] = {}
        self._states: dict[int, Any] = {}
        self._picks: dict[int, Picks] = {}  # of each chunk's tokens, by the ranks
        self._terms: list[Tensor] = []
        if sizes := [chunk.tokens for chunk in batches.chunks]:
            by_rank = routing.placement.by_rank(routing.placement.by_run(weights, _UNCHOSEN))
            parts = (each.split(sizes) if len(sizes) > 1 else [each] for each in (x, by_rank))
            self._states = dict(enumerate(zip(*parts, batches.leaving.split(sizes), strict=True)))

    def dispatch(self, index: int) -> None:
        x, weights, leaving = self._states[index]
        rows = self._batches.chunks[index].rows
        picks = Picks(leaving, rows[self._routing.group.rank])
        self._picks[index] = picks
        tokens = moves.Spread.apply(x, picks)
        weights = weights.transpose(0, 1).flatten(0, 1).index_select(0, picks.flat)
        self._send(index, Op.EXPERT_DISPATCH, rows, tokens, weights)

    def receive(self, index: int) -> None:
        self._states[index] = moves.Receive.apply(*self._states[index])

    def up(self, index: int) -> None:
        counts = self._batches.chunks[index].counts
        x, weights = self._states[index]
        self._states[index] = self._up(x, weights, self._all_own, counts)

    def down(self, index: int) -> None:
        self._states[index] = self._down(self._states[index])

    def send_back(self, index: int) -> None:
        rows = transposed(self._batches.chunks[index].rows)
        self._send(index, Op.EXPERT_COMBINE, rows, self._states[index])

    def combine(self, index: int) -> None:
        (sums,) = moves.Receive.apply(*self._states[index])
        self._states[index] = moves.Collect.apply(sums, self._picks[index])

    def own(self, index: int) -> None:
        half = self.halves[index]
        counts: Any = self._batches.own_counts
        hidden = self._up(self._x, self._own_weights, half, counts[half.start : half.stop])
        self._terms.append(self._down(hidden))

    def result(self) -> Tensor:
        routing = self._routing
        batches = self._batches
        chunks = list(self._states.values())
        terms = self._terms + ([torch.cat(chunks)] if len(chunks) > 1 else chunks)
        rows = sum(batches.own_counts or ()) + sum(sum(chunk.counts) for chunk in batches.chunks)
        width = self._x.shape[1]
        use = _Use(
            sum(call.work(1) for _, call, _ in self._calls.values()),
            sum(2 * moves.elements(routing.group, chunk.rows, width) for chunk in batches.chunks),
            None if self._most_bytes is None else self._queue,
        )
        return _Sum.apply(use, rows, *terms)

    def _send(self, index: int, op: Op, rows: list[list[int]], *parts: Tensor) -> None:
        exchange = moves.Exchange(self._routing.group, self._queue, op, rows)
        self._states[index] = moves.Send.apply(exchange, *parts), exchange

    def _up(self, x: Tensor, weights: Tensor, experts: range, counts: list[int]) -> _Hidden:
        weights = weights[:, experts.start : experts.stop]
        batch = Batch(experts, Picks(weights != _UNCHOSEN, counts))
        probs = weights.T.flatten().index_select(0, batch.picks.flat)
        token, call, matrices = self._call(0, self._experts.up)
        features = Up.apply(token, x, call, matrices, batch)
        if self._experts.weighs_input:
            features = (features * probs[:, None]).to(features.dtype)
            probs = torch.ones_like(probs)
            weights = torch.ones_like(weights)
        if (bias := self._experts.up.bias) is not None:
            features = features + functional.embedding(batch.picks.groups + experts.start, bias)
        return _Hidden(batch, features, probs, weights)

    def _down(self, hidden: _Hidden) -> Tensor:
        batch, features, probs, weights = hidden
        token, call, matrices = self._call(1, self._experts.down)
        sums = Down.apply(token, features, probs, self._experts.activation, call, matrices, batch)
        if (bias := self._experts.down.bias) is None:
            return sums
        weights = torch.where(batch.picks.mask, weights, 0).to(bias.dtype)
        return sums.addmm(weights, bias[batch.experts.start : batch.experts.stop])

    def _call(self, key: int, projection: Projection) -> tuple[Tensor, wgrad.Call, Any]:
        """Made after the first tokens have left, so that δW runs before δX is waited for."""
        if key not in self._calls:
            batches = len(self.halves) + len(self._batches.chunks)
            bare = projection._replace(weights=(), bias=None)
            call = wgrad.Call(bare, projection.shape, batches, self._queue, self._most_bytes)
            token = wgrad.WeightsNode.apply(call, *projection.weights)
            self._calls[key] = token, call, projection.weights
        return self._calls[key]


def _halves(batches: Batches, run_length: int) -> list[range]:
    """This rank's experts, with about equally many of its own tokens in each half."""
    counts = batches.own_counts
    if counts is None:
        return []
    if not batches.chunks or run_length == 1:
        return [range(len(counts))]
    total = sum(counts)
    middle = min(range(len(counts) + 1), key=lambda at: abs(2 * sum(counts[:at]) - total))
    return [range(middle), range(middle, len(counts))]


def _matrix_bytes(x: Tensor, batches: Batches, rank: int) -> int:
    """Of the tokens that this rank sees."""
    arriving = sum(row[rank] for chunk in batches.chunks for row in chunk.rows)
    return (len(x) + arriving) * x.shape[1] * x.itemsize


class _Use(NamedTuple):
    """What the backlog asks of a layer; see schedule/layer.py."""

    work_of_a_row: int
    elements: int
    queue: Group | None  # None: it defers nothing
    chunks: int = 1
    regathers: bool = False

    def work(self, rows: int) -> int:
        return rows * self.work_of_a_row

    def traffic(self, rows: int) -> int:
        return self.elements


class _Sum(torch.autograd.Function):
    """The layer's last node, with which its backward begins."""

    @staticmethod
    def forward(ctx: Any, use: _Use, rows: int, *terms: Tensor) -> Tensor:
        ctx.use = use
        ctx.rows = rows
        total, *others = terms
        total = total.detach()
        for term in others:
            total += term  # no node has saved it
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.use.queue is not None:
            backlog_of(ctx.use.queue).enter(ctx)
            # The residual stream has the same gradient, which a fused norm may overwrite.
            grad = grad.clone(memory_format=torch.contiguous_format)
        return None, None, *[grad] * (len(ctx.needs_input_grad) - 2)
