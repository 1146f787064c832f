"""Timing the schedule against overlap within each op, on stand-ins of a model's blocks.

What the schedule gains lies between the ops, so a trial runs several layers, forward and backward,
through the code that the model would run. It touches neither the model nor the generators.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tp_layers.autograd import ColumnLinear, RowLinear
from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import lone, stretch
from tp_layers.schedule.chunks import Chunks, Joiner
from tp_layers.schedule.layer import Deferral, Linear

# As `choice.for_layer`.
Chooser = Callable[[Tensor, tuple[Tensor, ...], Any, bool, int], Deferral | None]

_BLOCKS = 2  # the second one's weight gradients run behind the first one's transfers
_MOST_WIDTHS = 8  # of a stand-in's features. A head's logits would not fit beside the model's
_MARGIN = 0.95  # a real block has more Python, and a host that falls behind loses a small gain
_PER_OP = "overlap within each op"


def time_layer(name: str, linear: Linear, rows: int, deferral: Deferral) -> Deferral | None:
    """A layer that may be anywhere is timed in MLPs of its own shape."""
    features = linear.plan.features or 4 * linear.width
    plan = linear.plan._replace(features=min(features, _MOST_WIDTHS * linear.width))
    pair = [linear._replace(plan=plan, is_column=is_column) for is_column in (False, True)]
    ways = {
        _PER_OP: None,
        "deferred weight gradients": deferral,
        "deferred weight gradients, in 4 pieces": deferral._replace(pieces=4),
    }
    with _stand_in(pair, linear.width, rows) as block:
        runs = {key: block.layer_by_layer(lambda *_, way=way: way) for key, way in ways.items()}
        return ways[fastest(name, runs, block.group, block.input)]


def time_stretch(
    name: str,
    linears: Sequence[Linear],
    rows: int,
    counts: Sequence[int],
    deferral: Deferral,
    choose: Chooser,
) -> int:
    """The best count of chunks, or 0 if the layers are as fast by themselves."""
    ways = {"its layers by themselves": 0} | {f"a stretch of {n} chunks": n for n in counts}
    with _stand_in(linears, linears[0].width, rows) as block:
        runs = {
            key: block.pipelined(count, deferral) if count else block.layer_by_layer(choose)
            for key, count in ways.items()
        }
        return ways[fastest(name, runs, block.group, block.input)]


def fastest(name: str, runs: Mapping[str, Callable[[], object]], group: Group, like: Tensor) -> str:
    def on_wire(ask: Callable[[Any], Any]) -> Any:
        return group.consult(like, "timing", lambda transport: ask(transport.wire))

    return tuning.fastest(name, runs, like.device, on_wire, margin=_MARGIN)


@contextlib.contextmanager
def apart_from_the_model(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as contexts:
        if torch_compat.has_saved_tensors_hooks():  # a checkpoint must not record the trial
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2))
        contexts.enter_context(torch.autocast(device.type, enabled=False))
        yield


@contextlib.contextmanager
def _stand_in(linears: Sequence[Linear], width: int, rows: int) -> Iterator["_Block"]:
    with apart_from_the_model(linears[0].weights[0].device):
        yield _Block(linears, width, rows)


class _Block:
    """Rows and Columns in turn, with a norm before each Column and an activation after it."""

    def __init__(self, linears: Sequence[Linear], width: int, rows: int) -> None:
        group = linears[0].plan.group
        assert group is not None
        like = linears[0].weights[0]
        self.group: Group = group
        self.rows = rows
        self.linears = []
        for linear in linears:
            features = ceil_div(linear.plan.features, group.size)
            shape = (features, width) if linear.is_column else (width, features)
            weight = like.new_full(shape, 1 / shape[1]).requires_grad_(torch.is_grad_enabled())
            plan = linear.plan._replace(sink=None)
            self.linears.append(Linear((weight,), None, plan, linear.is_column))
        self.input = like.new_ones(rows, self.linears[0].weights[0].shape[1])
        self.input.requires_grad_(torch.is_grad_enabled())

    def layer_by_layer(self, choose: Chooser) -> Callable[[], None]:
        def block(x: Tensor) -> Tensor:
            for step in self._steps():
                x = self._apply(step, x, choose) if isinstance(step, Linear) else step(x, 0)
            return x

        return functools.partial(self._train, block)

    def pipelined(self, count: int, deferral: Deferral) -> Callable[[], None]:
        is_sharded = self.linears[0].plan.sequence_parallel
        shares = self.group.shares(self.rows) if is_sharded else [self.rows]
        chunks = Chunks(self.group, shares, count)

        def block(x: Tensor) -> Tensor:
            joiner = Joiner(chunks)
            stretch.run(chunks, chunks.of_whole(x), [*self._steps(), joiner], deferral)
            return joiner.whole

        return functools.partial(self._train, block)

    def _steps(self) -> list[Any]:
        steps: list[Any] = []
        for linear, following in zip(
            self.linears, [*self.linears[1:], self.linears[0]], strict=True
        ):
            features = following.weights[0].shape[1]
            between = functools.partial(_activation, features) if linear.is_column else _norm
            steps += [linear, between]
        return steps

    def _apply(self, linear: Linear, x: Tensor, choose: Chooser) -> Tensor:
        deferral = choose(x, linear.weights, linear.plan, linear.is_column, self.rows)
        seq_len = self.rows if linear.plan.sequence_parallel else None
        if deferral is None and linear.is_column:
            return ColumnLinear.apply(x, *linear.weights, None, linear.plan, seq_len)
        if deferral is None:
            return RowLinear.apply(x, *linear.weights, None, linear.plan)
        if linear.is_column:
            return lone.column(x, linear, seq_len, deferral)
        return lone.row(x, linear, deferral)

    def _train(self, block: Callable[[Tensor], Tensor]) -> None:
        x = self.input
        for _ in range(_BLOCKS):
            x = block(x)
        if x.requires_grad:
            weights = [linear.weights[0] for linear in self.linears]
            torch.autograd.grad(x, [self.input, *weights], x.detach())


def _norm(x: Tensor, index: int) -> Tensor:
    return functional.rms_norm(x + x, x.shape[-1:])


def _activation(features: int, x: Tensor, index: int) -> Tensor:
    """[rows, any] -> [rows, features]"""
    return functional.silu(functional.pad(x, (0, features - x.shape[-1])))
