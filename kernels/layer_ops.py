"""Each pass of a parallel linear layer as one custom op, which its backend schedules as a whole.

As in `ops.py`, matrices are 2-D and nothing is checked. A weight is [out, in]. `splits` gives each
rank's rows, or is None without sequence parallelism. The ops return new tensors, and write only
the weight gradient, to which they add if `accumulate` is set. `features` is the whole size of the
weight's sharded dimension, or 0 if it is unknown; it only tells layers apart when tuning.
"""

import functools
from collections.abc import Sequence

from torch import Size, Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import adding_wgrad
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.ops import matmul_flops
from tp_layers.kernels.runtime.group import group_named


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

    def work(
        backend: Backend, call: Call, shard: Tensor, weight: Tensor, bias: Tensor | None
    ) -> list[Tensor]:
        return backend.column_forward(call, shard, Weight(weight.T, sum(splits)), bias, keep)

    op = Op.ALL_GATHER_MATMUL_V2 if keep else Op.ALL_GATHER_MATMUL
    ranks = group_named(group)
    return ranks.run(
        op, shard, splits, shard.shape[1], work, shard, weight, bias, features=features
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

    def work(
        backend: Backend, call: Call, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        return backend.row_forward(call, input, Weight(weight.T, input.shape[0]), bias)

    ranks = group_named(group)
    op = Op.MATMUL_REDUCE_SCATTER
    if splits is None:
        op = Op.MATMUL_ALL_REDUCE
        splits = ranks.shares(input.shape[0])
    operands = input, weight, bias
    return ranks.run(op, input, splits, weight.shape[0], work, *operands, features=features)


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
    ranks = group_named(group)
    op = Op.COLUMN_BACKWARD_KEPT if kept else Op.COLUMN_BACKWARD
    if splits is None:
        op = Op.COLUMN_BACKWARD_ALL_REDUCE
        splits = ranks.shares(grad_output.shape[0])
    work = functools.partial(_backward, accumulate)
    operands = grad_output, weight, input, grad_weight
    return ranks.run(op, input, splits, input.shape[1], work, *operands, features=features)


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
    ranks = group_named(group)
    work = functools.partial(_backward, accumulate)
    operands = shard, weight, input, grad_weight
    width = shard.shape[1]
    return ranks.run(Op.ROW_BACKWARD, shard, splits, width, work, *operands, features=features)


def _backward(
    accumulate: bool,
    backend: Backend,
    call: Call,
    grad_output: Tensor,
    weight: Tensor,
    input: Tensor,
    grad_weight: Tensor,
) -> Tensor:
    rows = sum(call.splits)
    gradient = WeightGradient(grad_weight, rows, accumulate)
    backward = backend.row_backward if call.op == Op.ROW_BACKWARD else backend.column_backward
    grad_input = backward(call, grad_output, Weight(weight, rows), input, gradient)
    gradient.finish()
    return grad_input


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

    def work(backend: Backend, call: Call) -> None:
        gradient = WeightGradient(grad_weight, sum(splits), accumulate)
        add_wgrad = adding_wgrad(backend.wire, gradient, whole, shard_is_input)
        backend.start_gather(call, shard, on_whole=add_wgrad, at_once=True).wait()
        gradient.finish()

    group_named(group).run(Op.ALL_GATHER_WEIGHT_GRAD, shard, splits, shard.shape[1], work)
