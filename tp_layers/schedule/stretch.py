"""Runs a token-wise stretch of a model in chunks, so that one chunk travels while another computes.

    steps = [attention's Row, residual and norm, Column, activation, Row, ..., the next QKV]

The steps are cut at their transfers into stages, and `order.py` interleaves the chunks' stages.
No step may mix tokens, or draw random numbers.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from tp_layers.autograd import autocast
from tp_layers.kernels import open_ops, settings, torch_compat
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.validation import check_like
from tp_layers.schedule import deferred_wgrad, halves
from tp_layers.schedule.backlog import Backlog, Transfer
from tp_layers.schedule.chunks import Chunks
from tp_layers.schedule.layer import Deferral, Linear, product, stacked
from tp_layers.schedule.order import best_order


class Move(enum.Enum):
    SUM = enum.auto()  # all rows of this rank's term -> its rows of the sum
    GATHER = enum.auto()  # its rows -> all rows, on which every rank then computes the same


Function = Callable[[Any, int], Any]  # takes a chunk [rows, width], and its index
Step = Linear | Move | Function


def run(chunks: Chunks, inputs: list[Any], steps: Sequence[Step], deferral: Deferral) -> None:
    """Each step's result takes its input's place in that list, so that the input is freed."""
    stages: list[list[Function]] = [[]]
    costs = [0]
    for step in steps:
        if not isinstance(step, Linear | Move):
            stages[-1].append(step)
            continue
        half = _halves_of(step, chunks, deferral)
        stages[-1].append(half.start)
        cost = step.plan.features * step.width if isinstance(step, Linear) else 0
        costs[-1] += 0 if half.gathers else cost
        if chunks.is_sharded or not half.gathers:
            stages.append([])
            costs.append(0)
        costs[-1] += cost if half.gathers else 0
        stages[-1].append(half.wait)

    one_queue = settings.has_one_queue(inputs[0].device.type)
    latest_starts: list[Any] = [None] * chunks.count
    for stage, index in best_order(tuple(costs), chunks.count, one_queue):
        for function in stages[stage]:
            inputs[index] = function(inputs[index], index)
            if not chunks.is_sharded:
                _leave_room_in_backward(function, inputs[index], latest_starts, index)


def _leave_room_in_backward(function: Any, link: Any, latest: list[Any], index: int) -> None:
    """Without sequence parallelism, a Column all-reduces only in backward. Its wait there takes
    the place of the start before it, so that the other chunks' work hides this transfer too."""
    half = getattr(function, "__self__", None)
    if isinstance(half, _Halves) and function == half.start and link.grad_fn is not None:
        if not half.gathers:
            latest[index] = torch_compat.sequence_nr(link.grad_fn)
        elif latest[index] is not None:
            torch_compat.set_sequence_nr(link.grad_fn, latest[index])


def _halves_of(step: Linear | Move, chunks: Chunks, deferral: Deferral) -> "_Halves":
    if isinstance(step, Move):
        return _Sum(chunks) if step is Move.SUM else _Gather(chunks)
    return (_Column if step.is_column else _Row)(chunks, step, deferral)


class _Halves:
    """A step that communicates. `start` takes a chunk, and `wait` takes what that returned."""

    gathers: bool  # in forward. Else it reduces

    def __init__(self, chunks: Chunks) -> None:
        self.chunks = chunks
        self.handoffs = [halves.Handoff(chunks.group) for _ in range(chunks.count)]

    def start(self, x: Tensor, index: int) -> Tensor:
        raise NotImplementedError

    def wait(self, link: Tensor, index: int) -> Tensor:
        raise NotImplementedError


class _Sum(_Halves):
    gathers = False

    def start(self, x: Tensor, index: int) -> Tensor:
        splits = self.chunks.splits(index)
        move = functools.partial(open_ops.start_reduce, self.chunks.group, splits=splits)
        return halves.Start.apply(x, self.handoffs[index], move)

    def wait(self, link: Tensor, index: int) -> Tensor:
        group = self.chunks.group
        splits = self.chunks.splits(index)

        def adjoint(backlog: Backlog, grad: Tensor) -> Transfer:
            if splits is None:
                return Transfer(Pending.done(grad))
            pending = open_ops.start_gather(group, grad, splits, Op.ALL_GATHER)
            return backlog.started(pending, sum(splits) * grad.shape[1])

        return halves.Wait.apply(link, self.handoffs[index], adjoint)


class _Gather(_Halves):
    gathers = True

    def start(self, x: Tensor, index: int) -> Tensor:
        splits: Any = self.chunks.splits(index)
        move = functools.partial(
            open_ops.start_gather, self.chunks.group, splits=splits, op=Op.ALL_GATHER
        )
        return halves.Start.apply(x, self.handoffs[index], move)

    def wait(self, link: Tensor, index: int) -> Tensor:
        rank = self.chunks.group.rank
        splits: Any = self.chunks.splits(index)

        def adjoint(backlog: Backlog, grad: Tensor) -> Transfer:
            return Transfer(Pending.done(grad.split(splits)[rank]))

        return halves.Wait.apply(link, self.handoffs[index], adjoint)


class _Layer(_Halves):
    def __init__(self, chunks: Chunks, linear: Linear, deferral: Deferral) -> None:
        super().__init__(chunks)
        self.bias = linear.bias
        self.use, self.token = deferred_wgrad.begin(linear, deferral, chunks.count)
        self.weights = tuple(weight.detach() for weight in linear.weights)
        self.weight = Weight(stacked(self.weights).T, chunks.rows)

    def checked(self, x: Tensor) -> Tensor:
        x = autocast(x)
        try:
            check_like("input", x, self.weights[0], (*x.shape[:-1], self.use.shape[1]))
        except (TypeError, ValueError) as error:
            raise self.chunks.group.refuse(error) from None
        return x


class _Column(_Layer):
    gathers = True

    def __init__(self, chunks: Chunks, linear: Linear, deferral: Deferral) -> None:
        super().__init__(chunks, linear, deferral)
        self._shards: dict[int, Tensor] = {}

    def start(self, x: Tensor, index: int) -> Tensor:
        x = self.checked(x)
        self._shards[index] = x.detach()
        splits = self.chunks.splits(index)
        bias = None if self.bias is None else self.bias.detach()

        def move(shard: Tensor) -> Pending[tuple[Tensor, Tensor]]:
            if splits is None:
                return Pending(lambda: (product(shard, self.weight, bias), shard))
            return open_ops.start_gather_matmul(self.use.group, shard, self.weight, bias, splits)

        return halves.Start.apply(x, self.handoffs[index], move)

    def wait(self, link: Tensor, index: int) -> Tensor:
        layer = self.handoffs[index], self.use, self.weights
        rows = self._shards.pop(index), self.chunks.splits(index)
        return halves.WaitAndMatmul.apply(self.token, link, self.bias, *layer, *rows)


class _Row(_Layer):
    gathers = False

    def start(self, x: Tensor, index: int) -> Tensor:
        layer = self.handoffs[index], self.use, self.weight
        splits = self.chunks.splits(index)
        return halves.MatmulAndStart.apply(self.token, self.checked(x), *layer, splits)

    def wait(self, link: Tensor, index: int) -> Tensor:
        splits = self.chunks.splits(index)
        adjoint = functools.partial(deferred_wgrad.start_row_backward, self.use, splits=splits)
        out = halves.Wait.apply(link, self.handoffs[index], adjoint)
        return out if self.bias is None else out + self.bias
