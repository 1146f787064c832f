"""The matmuls and collectives that write into given memory, as custom ops.

Nothing is checked here. Matrices are 2-D, weights are [k, n], a bias is a contiguous [n], and
outputs are contiguous. `splits` gives each rank's rows, and `group` is a Group's name.
"""

from collections.abc import Sequence

from torch import Size, Tensor

from tp_layers.kernels.backends.pieces import copying_from, copying_into
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.compute import gemm
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.quantized import QuantizedWeight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.custom_op import custom_op
from tp_layers.kernels.lstm.columns import Columns
from tp_layers.kernels.runtime.group import group_named


def matmul_flops(rows: Size, weight: Size, *_: object) -> int:
    return 2 * rows[0] * weight[0] * weight[1]


def _gathered_flops(shard: Size, weight: Size, out: Size, *_: object) -> int:
    return matmul_flops(out, weight)


@custom_op("out", flops=matmul_flops)
def pure_matmul(input: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None) -> None:
    gemm.matmul(input, weight, out, bias)


@custom_op("out", flops=_gathered_flops)
def all_gather_matmul(
    shard: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    splits: Sequence[int],
    group: str,
) -> None:
    factor = Weight(weight, out.shape[0])
    group_named(group).run(
        Op.ALL_GATHER_MATMUL,
        shard,
        splits,
        shard.shape[1],
        lambda backend, call: backend.all_gather_matmul(call, shard, factor, out, bias, None),
    )


@custom_op("out", "gathered", flops=_gathered_flops)
def all_gather_matmul_v2(
    shard: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    gathered: Tensor,
    splits: Sequence[int],
    group: str,
) -> None:
    factor, keep = Weight(weight, out.shape[0]), copying_into(gathered)
    group_named(group).run(
        Op.ALL_GATHER_MATMUL_V2,
        shard,
        splits,
        shard.shape[1],
        lambda backend, call: backend.all_gather_matmul(call, shard, factor, out, bias, keep),
    )


@custom_op("out", flops=matmul_flops)
def matmul_reduce_scatter(
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    splits: Sequence[int],
    group: str,
) -> None:
    factor = Weight(weight, input.shape[0])
    group_named(group).run(
        Op.MATMUL_REDUCE_SCATTER,
        out,
        splits,
        out.shape[1],
        lambda backend, call: backend.matmul_reduce_scatter(call, input, factor, out, bias),
    )


@custom_op("out", flops=matmul_flops)
def matmul_all_reduce(
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    offset: Tensor | None,
    group_size: int,
    group: str,
) -> None:
    """With a `scale`, the weight is int8, and `group_size` is that of its quantization."""
    if scale is None:
        op, factor = Op.MATMUL_ALL_REDUCE, Weight(weight, input.shape[0])
    else:
        op, factor = Op.MATMUL_ALL_REDUCE_W8A16, QuantizedWeight(weight, scale, offset, group_size)
    ranks = group_named(group)
    ranks.run(
        op,
        out,
        ranks.shares(out.shape[0]),
        out.shape[1],
        lambda backend, call: backend.matmul_all_reduce(call, input, factor, out, bias),
    )


@custom_op(updates=("out",), flops=lambda dy, input, out, *_: matmul_flops(dy, out))
def weight_grad(grad_output: Tensor, input: Tensor, out: Tensor, accumulate: bool) -> None:
    """out (+)= grad_outputᵀ input"""
    gradient = WeightGradient(out, input.shape[0], accumulate)
    gradient.add(grad_output, input)
    gradient.finish()


@custom_op("out")
def all_gather(shard: Tensor, out: Tensor, splits: Sequence[int], group: str) -> None:
    group_named(group).run(
        Op.ALL_GATHER,
        shard,
        splits,
        shard.shape[1],
        lambda backend, call: backend.gather(call, shard, copying_into(out)),
    )


@custom_op("out")
def all_gather_columns(shard: Tensor, out: Tensor, group: str) -> None:
    """[rows, this rank's share of n] -> [rows, n]"""
    Columns(group_named(group), out.shape[1], Op.ALL_GATHER).gather(shard, out)


@custom_op("out")
def reduce_scatter(input: Tensor, out: Tensor, splits: Sequence[int], group: str) -> None:
    group_named(group).run(
        Op.REDUCE_SCATTER,
        out,
        splits,
        out.shape[1],
        lambda backend, call: backend.reduce_scatter(call, copying_from(input), out, None),
    )


@custom_op("out")
def all_reduce(input: Tensor, out: Tensor, group: str) -> None:
    ranks = group_named(group)
    ranks.run(
        Op.ALL_REDUCE,
        out,
        ranks.shares(out.shape[0]),
        out.shape[1],
        lambda backend, call: backend.all_reduce(call, copying_from(input), out, None),
    )
