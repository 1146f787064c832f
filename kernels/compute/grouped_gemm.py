"""Runs of rows, each multiplied by a matrix of its own."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tp_layers.kernels.compute.gemm import LOW_PRECISION, matmul
from tp_layers.kernels.errors import warn_once

Matrices = Tensor | Sequence[Tensor]  # [groups, k, n], or as many [k, n]
_Kernel = Callable[[Tensor, Any, Tensor], Tensor]  # takes x, the matrices, and the counts

_MOST_NPU_GROUPS = 128


def grouped_matmul(
    x: Tensor, matrices: Matrices, counts: Sequence[int], counts_on_device: Callable[[], Tensor]
) -> Tensor:
    """x [sum(counts), k] -> [sum(counts), n]. There must be a matrix, or a stack of none."""
    kernel = _kernel_for(x, matrices) if len(counts) > 1 and len(x) else None
    if kernel is not None:
        return kernel(x.contiguous(), matrices, counts_on_device())
    width = matrices.shape[2] if isinstance(matrices, Tensor) else matrices[0].shape[1]
    out = x.new_empty(len(x), width)
    runs = zip(counts, x.split(list(counts)), out.split(list(counts)), strict=True)
    for group, (count, rows, product) in enumerate(runs):
        if count:
            matmul(rows, matrices[group], product)
    return out


def _kernel_for(x: Tensor, matrices: Matrices) -> _Kernel | None:
    """One launch for all groups. torch's own is a loop elsewhere, and reads the counts back."""
    is_stacked = isinstance(matrices, Tensor)
    first = matrices[0]
    if x.dtype not in LOW_PRECISION or any(size % 8 for size in first.shape):
        return None
    kernel: _Kernel
    if _is_npu(x) and len(matrices) <= _MOST_NPU_GROUPS:
        kernel = _on_npu
    elif is_stacked and first.data_ptr() % 16 == 0 and _torch_has_one_kernel(x):
        kernel = _by_torch
    else:
        return None
    is_right = _passes_check(kernel, x.device, x.dtype, is_stacked, first.stride(1) != 1)
    return kernel if is_right else None


def _is_npu(x: Tensor) -> bool:
    return x.device.type == "npu"


def _torch_has_one_kernel(x: Tensor) -> bool:
    if x.device.type != "cuda" or x.dtype != torch.bfloat16 or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def _by_torch(x: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(x, matrices, offs=counts.cumsum(0, dtype=torch.int32))


def _on_npu(x: Tensor, matrices: Matrices, counts: Tensor) -> Tensor:
    weights = [matrices] if isinstance(matrices, Tensor) else list(matrices)
    options = {"split_item": 3, "group_type": 0, "group_list_type": 1}
    return sys.modules["torch_npu"].npu_grouped_matmul([x], weights, group_list=counts, **options)[
        0
    ]


@functools.cache
def _passes_check(
    kernel: _Kernel, device: torch.device, dtype: torch.dtype, is_stacked: bool, is_transposed: bool
) -> bool:
    """On small integers, so that it must be exact, with an idle group and odd counts."""
    counts = [5, 0, 30]
    x = (torch.arange(35 * 32, device=device) % 5 - 2).view(35, 32).to(dtype)
    stack = (torch.arange(3 * 32 * 32, device=device) % 7 - 3).view(3, 32, 32).to(dtype)
    stack = stack.mT if is_transposed else stack
    wanted = torch.cat([rows @ matrix for rows, matrix in zip(x.split(counts), stack, strict=True)])
    try:
        got = kernel(x, stack if is_stacked else list(stack), torch.tensor(counts, device=device))
        if not torch.equal(got, wanted.to(dtype)):
            raise ArithmeticError("wrong numbers in a self-check")
    except Exception as error:  # a chip or a release that it does not serve
        warn_once(f"multiplying the experts one by one: the grouped GEMM gave {error!r}")
        return False
    return True
