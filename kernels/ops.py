"""The matmuls and collectives that write into given memory, as custom ops.

Nothing is checked here. Matrices are 2-D, weights are [k, n], a bias is a contiguous [n], and
outputs are contiguous. `splits` gives each rank's rows, and `group` is a Group's name.
"""

from collections.abc import Sequence

from torch import Size, Tensor

from tp_layers.kernels import transfers
from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.pieces import CopyInto
from tp_layers.kernels.columns import gather_columns
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.compute import gemm
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.compute.quantized import QuantizedWeight
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.custom_op import custom_op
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
    operands = shard, weight, out, bias, None
    group_named(group).run(
        Op.ALL_GATHER_MATMUL, shard, splits, shard.shape[1], _gather_matmul, *operands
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
    operands = shard, weight, out, bias, gathered
    group_named(group).run(
        Op.ALL_GATHER_MATMUL_V2, shard, splits, shard.shape[1], _gather_matmul, *operands
    )


def _gather_matmul(
    backend: Backend,
    call: Call,
    shard: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    gathered: Tensor | None,
) -> None:
    keep = None if gathered is None else CopyInto(gathered)
    backend.all_gather_matmul(call, shard, Weight(weight, out.shape[0]), out, bias, keep)


@custom_op("out", flops=matmul_flops)
def matmul_reduce_scatter(
    input: Tensor,
    weight: Tensor,
    out: Tensor,
    bias: Tensor | None,
    splits: Sequence[int],
    group: str,
) -> None:
    operands = input, weight, out, bias
    group_named(group).run(
        Op.MATMUL_REDUCE_SCATTER, out, splits, out.shape[1], _matmul_reduce, *operands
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
    ranks = group_named(group)
    splits = ranks.shares(out.shape[0])
    if scale is None:
        operands = input, weight, out, bias
        ranks.run(Op.MATMUL_ALL_REDUCE, out, splits, out.shape[1], _matmul_reduce, *operands)
        return
    factor = QuantizedWeight(weight, scale, offset, group_size)

    def work(backend: Backend, call: Call) -> None:
        backend.matmul_all_reduce(call, input, factor, out, bias)

    ranks.run(Op.MATMUL_ALL_REDUCE_W8A16, out, splits, out.shape[1], work)


def _matmul_reduce(
    backend: Backend, call: Call, input: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None
) -> None:
    scatters = call.op == Op.MATMUL_REDUCE_SCATTER
    reduce = backend.matmul_reduce_scatter if scatters else backend.matmul_all_reduce
    reduce(call, input, Weight(weight, input.shape[0]), out, bias)


@custom_op(updates=("out",), flops=lambda dy, input, out, *_: matmul_flops(dy, out))
def weight_grad(grad_output: Tensor, input: Tensor, out: Tensor, accumulate: bool) -> None:
    """out (+)= grad_outputᵀ input"""
    gradient = WeightGradient(out, input.shape[0], accumulate)
    gradient.add(grad_output, input)
    gradient.finish()


@custom_op("out")
def all_gather(shard: Tensor, out: Tensor, splits: Sequence[int], group: str) -> None:
    transfers.start_all_gather(group_named(group), shard, out, splits, at_once=True).wait()


@custom_op("out")
def all_gather_columns(shard: Tensor, out: Tensor, group: str) -> None:
    """[rows, this rank's share of n] -> [rows, n]"""
    gather_columns(group_named(group), shard, out)


@custom_op("out")
def reduce_scatter(input: Tensor, out: Tensor, splits: Sequence[int], group: str) -> None:
    transfers.start_reduce_scatter(group_named(group), input, out, splits, at_once=True).wait()


@custom_op("out")
def all_reduce(input: Tensor, out: Tensor, group: str) -> None:
    transfers.start_all_reduce(group_named(group), input, out, at_once=True).wait()


@custom_op("out")
def all_to_all(input: Tensor, out: Tensor, rows: Sequence[int], group: str) -> None:
    """rows[sender × ranks + receiver] travel between each two ranks."""
    ranks = group_named(group)
    table = [rows[at : at + ranks.size] for at in range(0, len(rows), ranks.size)]
    transfers.start_all_to_all(ranks, input, out, table, at_once=True).wait()
