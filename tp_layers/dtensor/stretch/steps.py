"""A traced block's parts, as the steps of a stretch. A chunk is [rows, width]."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from tp_layers import functional
from tp_layers.autograd import Plan, autocast
from tp_layers.collectives import replicated
from tp_layers.dtensor import linear, replicas
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.parameters import local
from tp_layers.dtensor.shares import chunk
from tp_layers.dtensor.stretch.tracing import Op, Symbol
from tp_layers.schedule import dropout, stretch
from tp_layers.schedule.chunks import Chunks
from tp_layers.schedule.layer import Linear


def columns(modules: Sequence[nn.Linear], like: Tensor, is_sharded: bool) -> Linear:
    operands = [linear.column_operands(module, layer_of(module).deal) for module in modules]
    weights = [weight for weight, _ in operands]
    biases = [bias for _, bias in operands]
    features = sum(module.out_features for module in modules)
    plan = Plan(layer_of(modules[0]).group, is_sharded, features=features)
    return functional.checked_linear(like, weights, biases, plan, is_column=True)


def row(module: nn.Linear, like: Tensor, is_sharded: bool) -> Linear:
    group = layer_of(module).group
    bias = local(module.bias, Replicate())
    if bias is not None and is_sharded:
        bias = replicated(bias, group)
    plan = Plan(group, is_sharded, features=module.in_features)
    return functional.checked_linear(
        like, [linear.row_weight(module)], [bias], plan, is_column=False
    )


def width_of(column: nn.Linear) -> int:
    """Of this rank's output."""
    layer = layer_of(column)
    if layer.deal is not None:
        return layer.deal.received
    return chunk(column.out_features, layer.group.rank, layer.group.size)[1]


def outline(
    modules: Sequence[nn.Linear], like: Tensor, is_sharded: bool, is_column: bool
) -> Linear:
    """Enough of `columns` or `row` to choose a schedule by. It communicates nothing."""
    features = sum(m.out_features if is_column else m.in_features for m in modules)
    plan = Plan(layer_of(modules[0]).group, is_sharded, features=features)
    with torch.no_grad():
        weight = linear.stored_weight(modules[0])
    return Linear((autocast(weight.new_empty(())).expand(weight.shape),), None, plan, is_column)


class Stretch:
    """Collects steps. Each chunk has the values of the symbols that are still to be used."""

    def __init__(self, chunks: Chunks, like: Tensor) -> None:
        """`like` is the blocks' input."""
        self.chunks = chunks
        self.like = like
        self.steps: list[stretch.Step] = []
        self._values: list[dict[Symbol, Any]] = [{} for _ in range(chunks.count)]
        self._last_uses: dict[Symbol, object] = {}

    def give(self, symbol: Symbol, shard: Tensor) -> None:
        for values, rows in zip(self._values, self.chunks.of_shard(shard), strict=True):
            values[symbol] = rows

    def joined(self, symbol: Symbol) -> Tensor:
        """After the run, for a symbol that was kept: its value, in the shape of `like`."""
        rows = torch.cat([values[symbol] for values in self._values])
        return rows.view(*self.like.shape[:-1], rows.shape[1])

    def keep(self, symbol: Symbol) -> None:
        """After its last use has been added."""
        self._last_uses.pop(symbol, None)

    def store(self, *symbols: Symbol, sizes: Sequence[int] = ()) -> None:
        """Names the chunk, or with `sizes` its runs of columns."""

        def step(x: Tensor, index: int) -> None:
            parts = x.split(list(sizes), -1) if len(symbols) > 1 else [x]
            self._values[index].update(zip(symbols, parts, strict=True))

        self.steps.append(step)

    def load(self, symbol: Symbol) -> None:
        self._add(Op(lambda x: x, (symbol,), symbol), stores=False)

    def add_ops(self, ops: Sequence[Op], dtype: torch.dtype) -> None:
        """Dropout draws now, for tensors of `dtype`."""
        for op in ops:
            function = op.function
            if isinstance(function, nn.Dropout):
                like = self.like.new_empty((), dtype=dtype).expand(self.like.shape)
                drop = dropout.draw(function, function.p, like, self.chunks)
                self.load(op.arguments[0])
                self.steps.append(drop)
                self.store(op.result)
                continue
            if isinstance(function, nn.Module):
                function = replicas.bound(function, self.chunks.group, self.chunks.is_sharded)
            self._add(op._replace(function=function), stores=True)

    def _add(self, op: Op, stores: bool) -> None:
        symbols = {argument for argument in op.arguments if isinstance(argument, Symbol)}
        last_uses = self._last_uses
        all_values = self._values

        def step(_: object, index: int) -> Any:
            values = all_values[index]
            result = op.function(*(values[a] if isinstance(a, Symbol) else a for a in op.arguments))
            for symbol in symbols:
                if last_uses.get(symbol) is op:
                    del values[symbol]
            if stores:
                values[op.result] = result
            return result

        last_uses.update(dict.fromkeys(symbols, op))
        self.steps.append(step)
