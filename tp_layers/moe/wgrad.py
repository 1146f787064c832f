"""The experts' weight gradients: one GEMM for each expert, on the rows of all batches.

They join the backlog of schedule/deferred_wgrad.py, and reach autograd in the same way.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.runtime.group import Group
from tp_layers.moe.experts import Projection
from tp_layers.schedule.backlog import Job, backlog_of
from tp_layers.schedule.lookahead import Node

_JOBS = 4  # of one projection. Each makes copies of its own experts' rows only


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a projection, as its autograd nodes see it. It holds no tensor."""

    projection: Projection  # without its weights and bias
    shape: tuple[int, ...]  # [experts, out, in]
    batches: int
    queue: Group  # whose backlog
    most_bytes: int | None  # that the backlog may hold. None: δW is done within this layer

    def work(self, rows: int) -> int:
        return rows * self.shape[1] * self.shape[2]


class Operand(NamedTuple):
    """A batch's rows, expert after expert: all of `source`, or the `picked` ones."""

    source: Tensor
    picked: Tensor | None = None

    def rows(self, start: int, stop: int) -> Tensor:
        if self.picked is None:
            return self.source[start:stop]
        return self.source.index_select(0, self.picked[start:stop])


class _Part(NamedTuple):
    counts: list[int]  # for all of this rank's experts
    dy: Operand
    x: Operand


class WeightsNode(torch.autograd.Function):
    """Its output is the first input of every batch's matmul."""

    @staticmethod
    def forward(ctx: Any, call: Call, *weights: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.call = call
        ctx.like = weights[0].new_empty(()).expand(weights[0].shape)
        return weights[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        backlog = backlog_of(ctx.call.queue)
        backlog.complete(ctx)
        gradients: Any = backlog.kept.pop(ctx)
        return None, *gradients.close()


def is_needed(node: Node) -> bool:
    return node.needs_input_grad[0] and torch_compat.will_execute(node.next_functions[0][0])


def add(node: Node, experts: range, counts: list[int], dy: Operand, x: Operand) -> None:
    """From a batch's matmul, in backward. The last one queues the jobs."""
    call: Call = node.call
    owner = node.next_functions[0][0]
    backlog = backlog_of(call.queue)
    parts: Any = backlog.kept.setdefault((owner, "parts"), [])
    parts.append(_Part([0] * experts.start + counts + [0] * (call.shape[0] - experts.stop), dy, x))
    if len(parts) < call.batches:
        return
    del backlog.kept[owner, "parts"]
    gradients = _Gradients(call, owner.like, owner.needs_input_grad[1:])
    backlog.kept[owner] = gradients
    jobs = []
    for first, end in pairwise(accumulate(split_sizes(call.shape[0], _JOBS), initial=0)):
        rows = sum(sum(part.counts[first:end]) for part in parts)
        run = functools.partial(gradients.compute, parts, range(first, end))
        jobs.append(Job(owner, run, call.work(rows), 0, 0))
    jobs[-1].nbytes = sum(part.dy.source.nbytes + part.x.source.nbytes for part in parts)
    if call.most_bytes is not None:
        number = backlog.ahead.deadline(torch_compat.sequence_nr(owner))
        torch_compat.set_sequence_nr(owner, number)
    backlog.defer(jobs, call.most_bytes)
    if call.most_bytes is None and call.batches == 1:  # there is no transfer to hide
        backlog.complete(owner)


class _Gradients:
    def __init__(self, call: Call, like: Tensor, wanted: Sequence[bool]) -> None:
        self._projection = call.projection
        self._like = like
        self._wanted = wanted
        self._outs: dict[int, tuple[Tensor, bool]] = {}  # each, and whether it is added to

    def compute(self, parts: list[_Part], experts: range) -> None:
        if not experts:
            return
        counts = [part.counts for part in parts]
        dys = _by_expert([part.dy for part in parts], counts, experts)
        xs = _by_expert([part.x for part in parts], counts, experts)
        as_stack = self._projection.as_stack
        for expert, dy, x in zip(experts, dys, xs, strict=True):
            index = 0 if as_stack else expert
            if not self._wanted[index]:
                continue
            out, accumulate = self._out(index)
            out = as_stack(out)[expert] if as_stack else out
            is_transposed = out.stride(1) != 1
            gradient = WeightGradient(out.T if is_transposed else out, len(x), accumulate)
            if len(x):
                gradient.add(*((x, dy) if is_transposed else (dy, x)))
            gradient.finish()  # an idle expert's is zero

    def close(self) -> list[Tensor | None]:
        """What autograd gets for each weight."""
        sinks = self._projection.sinks
        found: list[Tensor | None] = []
        for index, is_wanted in enumerate(self._wanted):
            if not is_wanted:
                found.append(None)
            else:
                found.append(sinks[index].close(self._like) if sinks else self._out(index)[0])
        return found

    def _out(self, index: int) -> tuple[Tensor, bool]:
        if index not in self._outs:
            sinks = self._projection.sinks
            like = self._like
            self._outs[index] = (
                sinks[index].open() if sinks else (like.new_empty(like.shape), False)
            )
        return self._outs[index]


def _by_expert(
    operands: list[Operand], counts: list[list[int]], experts: range
) -> Sequence[Tensor]:
    """Each of these experts' rows, from all batches."""
    pieces: list[Sequence[Tensor]] = []  # [batch][expert]
    for operand, sizes in zip(operands, counts, strict=True):
        start = sum(sizes[: experts.start])
        own = sizes[experts.start : experts.stop]
        if any(own):
            pieces.append(operand.rows(start, start + sum(own)).split(own))
    if len(pieces) < 2:
        return pieces[0] if pieces else [operands[0].source[:0]] * len(experts)
    by_expert = list(zip(*pieces, strict=True))
    whole = torch.cat([piece for own_pieces in by_expert for piece in own_pieces])
    return whole.split([sum(map(len, own_pieces)) for own_pieces in by_expert])
