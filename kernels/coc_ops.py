"""Matmuls fused with the collective beside them, on plain tensors and outside autograd.

The product is [m, k] × [k, n] on W ranks. Each op writes into `output` and returns it.

input2      [k, n] when its first size is k, else [n, k]; `transposed` overrides that guess
bias        [n] or [1, n], added once, after the collective
splits      each rank's share of the m rows; by default as `torch.tensor_split` gives them
group       by default Megatron's tensor-parallel group, else the default group, else this process
backend     a backend to force; by default TP_LAYERS_BACKEND, else the first that can take the call
chunks      the pieces that each rank's rows are cut into; by default chosen from the sizes
compress    "int8": what travels is rounded to 8 bits, for links that overlap cannot hide
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tp_layers.kernels import ops
from tp_layers.kernels.runtime.group import Group, group_for_call
from tp_layers.kernels.validation import (
    check_first,
    check_output,
    check_quantization,
    factors,
    row_splits,
)

__all__ = [
    "all_gather_matmul",
    "all_gather_matmul_v2",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "pure_matmul",
]


def pure_matmul(
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool | None = None,
) -> Tensor:
    """input1 [m, k] -> output [m, n], with no communication."""
    input1, weight, bias = factors(input1, input2, bias, transposed)
    shape = (input1.shape[0], weight.shape[1])
    check_output("output", output, shape, input1, input2=input2, bias=bias)
    out = _writable(output)
    ops.pure_matmul(input1, weight, out, bias)
    return _written(output, out)


def all_gather_matmul(
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    transposed: bool | None = None,
    splits: Sequence[int] | None = None,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
) -> Tensor:
    """input1 [m/W, k] -> output [m, n]. n may differ between ranks."""
    tp = group_for_call(group, backend, chunks, compress)
    _gather_matmul(tp, input1, input2, output, (), bias, transposed, splits)
    return output


def all_gather_matmul_v2(
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    comm_output: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    transposed: bool | None = None,
    splits: Sequence[int] | None = None,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
) -> tuple[Tensor, Tensor]:
    """`all_gather_matmul` that also leaves the gathered input in comm_output [m, k]."""
    tp = group_for_call(group, backend, chunks, compress)
    _gather_matmul(tp, input1, input2, output, (comm_output,), bias, transposed, splits)
    return output, comm_output


def matmul_reduce_scatter(
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    transposed: bool | None = None,
    splits: Sequence[int] | None = None,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
) -> Tensor:
    """input1 [m, k] -> output [m/W, n], summed over ranks. k may differ between ranks."""
    tp = group_for_call(group, backend, chunks, compress)
    try:
        input1, weight, bias = factors(input1, input2, bias, transposed)
        splits = row_splits(tp, input1.shape[0], splits)
        shape = (splits[tp.rank], weight.shape[1])
        check_output("output", output, shape, input1, input2=input2, bias=bias)
    except (TypeError, ValueError) as error:
        raise tp.refuse(error) from None
    out = _writable(output)
    ops.matmul_reduce_scatter(input1, weight, out, bias, splits, tp.name)
    return _written(output, out)


def matmul_all_reduce(
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    bias: Tensor | None = None,
    *,
    group: ProcessGroup | None = None,
    transposed: bool | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    antiquant_group_size: int = 0,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
) -> Tensor:
    """input1 [m, k] -> output [m, n], summed over ranks, with the same bits on each.

    With `antiquant_scale`, input2 is int8 and stands for (input2 + offset) × scale. Both are
    [1], [n], or [ceil(k / antiquant_group_size), n], in input1's dtype, which is fp16 or bf16.
    """
    tp = group_for_call(group, backend, chunks, compress)
    quantization = antiquant_scale, antiquant_offset, antiquant_group_size
    try:
        weight_dtype = None if antiquant_scale is None else torch.int8
        input1, weight, bias = factors(input1, input2, bias, transposed, weight_dtype)
        check_quantization(input1, weight, *quantization)
        shape = (input1.shape[0], weight.shape[1])
        check_output("output", output, shape, input1, input2=input2, bias=bias)
    except (TypeError, ValueError) as error:
        raise tp.refuse(error) from None
    out = _writable(output)
    ops.matmul_all_reduce(input1, weight, out, bias, *quantization, tp.name)
    return _written(output, out)


def _gather_matmul(
    tp: Group,
    input1: Tensor,
    input2: Tensor,
    output: Tensor,
    comm_outputs: tuple[Tensor, ...],  # one or none
    bias: Tensor | None,
    transposed: bool | None,
    splits: Sequence[int] | None,
) -> None:
    try:
        input1, weight, bias = factors(input1, input2, bias, transposed)
        check_first("output", output, 2)
        rows, (k, n) = output.shape[0], weight.shape
        splits = row_splits(tp, rows, splits)
        if input1.shape[0] != splits[tp.rank]:
            raise ValueError(
                f"input1 must have {splits[tp.rank]} rows on rank {tp.rank}, since output's "
                f"{rows} rows split as {splits}; got {input1.shape[0]}"
            )
        others = {"input2": input2, "bias": bias}
        for whole in comm_outputs:
            check_output("comm_output", whole, (rows, k), input1, **others, output=output)
            others["comm_output"] = whole
        check_output("output", output, (rows, n), input1, **others)
    except (TypeError, ValueError) as error:
        raise tp.refuse(error) from None
    out = _writable(output)
    if comm_outputs:
        gathered = _writable(comm_outputs[0])
        ops.all_gather_matmul_v2(input1, weight, out, bias, gathered, splits, tp.name)
        _written(comm_outputs[0], gathered)
    else:
        ops.all_gather_matmul(input1, weight, out, bias, splits, tp.name)
    _written(output, out)


def _writable(output: Tensor) -> Tensor:
    if not output.is_contiguous():
        return output.new_empty(output.shape)
    return output.detach() if output.requires_grad else output


def _written(output: Tensor, out: Tensor) -> Tensor:
    if not output.is_contiguous():
        output.detach().copy_(out)
    elif not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(output)  # native writes bypass the counter
    return output
