"""Each pass of a parallel linear layer as one custom op, which its backend schedules as a whole.

As in `ops.py`, matrices are 2-D and nothing is checked. A weight is [out, in]. `splits` gives each
rank's rows, or is None without sequence parallelism. The ops return new tensors, and write only
the weight gradient, to which they add if `accumulate` is set. `features` is the whole size of the
weight's sharded dimension, or 0 if it is unknown; it only tells layers apart when tuning.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Size, Tensor

from tp_layers.kernels.backends.pieces import rows_like
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.ops import matmul_flops
from tp_layers.kernels.runtime.communicator import Work
from tp_layers.kernels.runtime.group import Group, group_named


def _like_column_forward(
    shard: Tensor, weight: Tensor, bias: object, keep: bool, splits: Sequence[int], *_: object
) -> list[Tensor]:
    return [shard.new_empty(sum(splits), width) for width in weight.shape[: 1 + keep]]


def _column_flops(
    shard: Size, weight: Size, bias: object, keep: bool, splits: Sequence[int], *_: object
) -> int:
    return 2 * sum(splits) * weight[0] * weight[1]


def _like_sum(
    terms: Tensor, width: int, splits: Sequence[int] | None, _: int, group: str
) -> Tensor:
    rows = terms.shape[0] if splits is None else splits[group_named(group).rank]
    return terms.new_empty(rows, width)


@custom_op(returns=_like_column_forward, flops=_column_flops)
def column_forward(
    shard: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    keep: bool,
    splits: Sequence[int],
    features: int,
    group: str,
) -> list[Tensor]:
    """[gather(shard) weightᵀ + bias], and with `keep` gather(shard) after it."""
    factor = Weight(weight.T, sum(splits))
    return group_named(group).run(
        Op.ALL_GATHER_MATMUL_V2 if keep else Op.ALL_GATHER_MATMUL,
        shard,
        splits,
        shard.shape[1],
        lambda backend, call: backend.column_forward(call, shard, factor, bias, keep),
        features=features,
    )


@custom_op(returns=lambda x, w, *rest: _like_sum(x, w.shape[0], *rest[-3:]), flops=matmul_flops)
def row_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    splits: Sequence[int] | None,
    features: int,
    group: str,
) -> Tensor:
    """Σ input weightᵀ + bias over the ranks: this rank's rows, or all without `splits`."""
    ranks, rows = group_named(group), input.shape[0]
    factor = Weight(weight.T, rows)
    return ranks.run(
        Op.MATMUL_ALL_REDUCE if splits is None else Op.MATMUL_REDUCE_SCATTER,
        input,
        ranks.shares(rows) if splits is None else splits,
        weight.shape[0],
        lambda backend, call: backend.row_forward(call, input, factor, bias),
        features=features,
    )


@custom_op(
    updates=("grad_weight",),
    returns=lambda dy, w, *rest: _like_sum(dy, w.shape[1], *rest[-3:]),
    flops=lambda dy, weight, *_: 2 * matmul_flops(dy, weight),
)
def column_backward(
    grad_output: Tensor,
    weight: Tensor,
    input: Tensor,
    grad_weight: Tensor,
    accumulate: bool,
    kept: bool,
    splits: Sequence[int] | None,
    features: int,
    group: str,
) -> Tensor:
    """The input gradient. `input` is this rank's shard, or with `kept` the gathered input."""
    ranks, rows = group_named(group), grad_output.shape[0]
    op = Op.COLUMN_BACKWARD_KEPT if kept else Op.COLUMN_BACKWARD
    if splits is None:
        op, splits = Op.COLUMN_BACKWARD_ALL_REDUCE, ranks.shares(rows)
    factor = Weight(weight, rows)

    def work(backend: Any, call: Call, gradient: WeightGradient) -> Tensor:
        return backend.column_backward(call, grad_output, factor, input, gradient)

    return _with_gradient(ranks, op, input, splits, work, grad_weight, accumulate, features)


@custom_op(
    updates=("grad_weight",),
    returns=lambda shard, weight, input, *_: input.new_empty(input.shape),
    flops=lambda shard, weight, input, *_: 2 * matmul_flops(input, weight),
)
def row_backward(
    shard: Tensor,
    weight: Tensor,
    input: Tensor,
    grad_weight: Tensor,
    accumulate: bool,
    splits: Sequence[int],
    features: int,
    group: str,
) -> Tensor:
    """The input gradient. `shard` is this rank's rows of the output gradient."""
    factor = Weight(weight, input.shape[0])

    def work(backend: Any, call: Call, gradient: WeightGradient) -> Tensor:
        return backend.row_backward(call, shard, factor, input, gradient)

    ranks = group_named(group)
    return _with_gradient(
        ranks, Op.ROW_BACKWARD, shard, splits, work, grad_weight, accumulate, features
    )


@custom_op(updates=("grad_weight",), flops=lambda shard, whole, dw, *_: matmul_flops(whole, dw))
def all_gather_weight_grad(
    shard: Tensor,
    whole: Tensor,
    grad_weight: Tensor,
    accumulate: bool,
    shard_is_input: bool,
    splits: Sequence[int],
    group: str,
) -> None:
    """The weight gradient alone. Column has a shard of its input, and Row of its δY."""

    def work(backend: Any, call: Call, gradient: WeightGradient) -> None:
        def add(piece: Tensor, start: int) -> None:
            other = rows_like(whole, piece, start)
            gradient.add(*((other, piece) if shard_is_input else (piece, other)))

        backend.gather(call, shard, add)

    ranks = group_named(group)
    _with_gradient(ranks, Op.ALL_GATHER_WEIGHT_GRAD, shard, splits, work, grad_weight, accumulate)


def _with_gradient(
    ranks: Group,
    op: Op,
    like: Tensor,
    splits: Sequence[int],
    work: Callable[[Any, Call, WeightGradient], Any],
    grad_weight: Tensor,
    accumulate: bool,
    features: int = 0,
) -> Any:
    def into(out: Tensor) -> Work[Any]:
        def run(backend: Any, call: Call) -> Any:
            gradient = WeightGradient(out, sum(splits), accumulate)
            result = work(backend, call, gradient)
            gradient.finish()
            return result

        return run

    def rehearsal() -> Work[Any]:
        return into(grad_weight.new_zeros(grad_weight.shape))

    return ranks.run(op, like, splits, like.shape[1], into(grad_weight), False, features, rehearsal)
