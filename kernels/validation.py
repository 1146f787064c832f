"""Checks on the public ops' arguments. Each error names the argument and what was expected."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.rounds import ceil_div
from tp_layers.kernels.compute.gemm import LOW_PRECISION
from tp_layers.kernels.runtime.group import Group

DTYPES = (*LOW_PRECISION, torch.float32, torch.float64)


def check_first(name: str, tensor: Tensor, dims: int) -> None:
    """Checks an op's first tensor. `check_like` then compares the others with it."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        _check_dense(name, tensor)
    if tensor.ndim != dims:
        raise ValueError(f"{name} must have {dims} dimensions, got shape {list(tensor.shape)}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be fp16, bf16, fp32 or fp64, got {tensor.dtype}")


def check_like(
    name: str,
    tensor: Tensor,
    first: Tensor,
    *shapes: tuple[int, ...],
    dtype: torch.dtype | None = None,
) -> None:
    """`tensor` has one of `shapes`, if any is given, and the device and dtype of `first`."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided:
        _check_dense(name, tensor)
    if tensor.dtype != (dtype or first.dtype):
        raise TypeError(f"{name} must have dtype {dtype or first.dtype}, got {tensor.dtype}")
    if not (tensor.is_cpu and first.is_cpu) and tensor.device != first.device:
        raise ValueError(f"{name} must be on device {first.device}, got {tensor.device}")
    if shapes and tensor.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {expected}, got {list(tensor.shape)}")


def _check_dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    # A wrapper such as DTensor has no memory of its own for the kernels to read.
    if tensor.layout != torch.strided or hasattr(tensor, "to_local"):
        raise TypeError(f"{name} must be a dense local tensor, got a sparse or distributed one")


def factors(
    input1: Tensor,
    input2: Tensor,
    bias: Tensor | None,
    transposed: bool | None,
    weight_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """input1 [rows, k], the weight as [k, n] and the bias as [n], all outside autograd."""
    check_first("input1", input1, 2)
    check_like("input2", input2, input1, dtype=weight_dtype)
    k = input1.shape[1]
    if transposed is None and input2.ndim == 2:
        transposed = input2.shape[0] != k
    if input2.ndim != 2 or input2.shape[1 if transposed else 0] != k:
        raise ValueError(
            f"input2 must have shape [{k}, n], or [n, {k}] if transposed, to match input1 "
            f"{list(input1.shape)}; got {list(input2.shape)} with transposed={transposed}"
        )
    weight = input2.T if transposed else input2
    if bias is not None:
        n = weight.shape[1]
        check_like("bias", bias, input1, (n,), (1, n))
        bias = bias.detach().reshape(n).contiguous()
    if input1.requires_grad or weight.requires_grad:
        return input1.detach(), weight.detach(), bias
    return input1, weight, bias


def row_splits(group: Group, rows: int, splits: Sequence[int] | None) -> list[int]:
    if splits is None:
        return group.shares(rows)
    sizes = splits.tolist() if isinstance(splits, Tensor) else list(splits)
    whole_numbers = all(isinstance(size, int | torch.SymInt) and size >= 0 for size in sizes)
    if not whole_numbers or len(sizes) != group.size or sum(sizes) != rows:
        raise ValueError(
            f"splits must be {group.size} row counts, one for each rank, that add up to {rows}; "
            f"got {sizes}"
        )
    return sizes


def check_output(
    name: str, output: Tensor, shape: tuple[int, int], input1: Tensor, /, **others: Tensor | None
) -> None:
    check_like(name, output, input1, shape)
    if not output.is_contiguous():  # it is written last, from a temporary, so it may overlap
        if any(n > 1 and step == 0 for n, step in zip(shape, output.stride(), strict=True)):
            raise ValueError(f"{name} must not be an expanded tensor")
        return
    if torch.compiler.is_compiling():
        return
    others["input1"] = input1
    for other_name, other in others.items():
        if other is not None and torch_compat.is_alias_of(output, other):
            (start, end), (other_start, other_end) = _extent(output), _extent(other)
            if max(start, other_start) < min(end, other_end):
                raise ValueError(f"{name} overlaps {other_name}; it needs memory of its own")


def _extent(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():  # every empty tensor is, too
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def check_quantization(
    input1: Tensor, weight: Tensor, scale: Tensor | None, offset: Tensor | None, group_size: int
) -> None:
    if scale is None:
        if offset is not None or group_size:
            raise ValueError("antiquant_offset and antiquant_group_size need an antiquant_scale")
        return
    if input1.dtype not in LOW_PRECISION:
        raise TypeError(f"input1 must be fp16 or bf16 with int8 weights, got {input1.dtype}")
    if group_size < 0 or group_size % 32:
        raise ValueError(f"antiquant_group_size must be 0 or a multiple of 32, got {group_size}")
    k, n = weight.shape
    shapes = [(ceil_div(k, group_size), n)] if group_size else [(1,), (n,), (1, n)]
    check_like("antiquant_scale", scale, input1, *shapes)
    if offset is not None:
        check_like("antiquant_offset", offset, input1, tuple(scale.shape))
