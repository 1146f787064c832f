"""What the two GEMM kernels share: loading blocks, multiplying a tile and storing it.

A matrix reaches a kernel as a TMA descriptor where the GPU has them and its rows are aligned, and
as a pointer otherwise. Either way its rows are contiguous, and its row stride comes with it.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tp_layers.kernels.backends.triton.tiles import Machine, Tiles, threads
from tp_layers.kernels.compute.triton.intrinsics import dot, rounded

GROUP = tl.constexpr(8)


@triton.jit
def corner(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column. Tiles that run together form a block, to share the L2."""
    in_group = GROUP * ((columns + N - 1) // N)
    first = tile // in_group * GROUP
    height = tl.minimum((rows + M - 1) // M - first, GROUP)
    return (first + tile % in_group % height) * M, tile % in_group // height * N


@triton.jit
def load_block(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    end_row: tl.tensor,
    end_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[ROWS, COLUMNS], with zeros outside the matrix. Rows from `end_row` on may hold anything."""
    if TMA:
        block = matrix.load([row, column])
    else:
        i, j = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
        inside = (i < end_row) & (j < end_column)
        block = tl.load(matrix + i.to(tl.int64) * stride + j, mask=inside, other=0.0)
    return block


@triton.jit
def multiply_tile(
    input: tl.tensor,
    input_stride: tl.tensor,
    row: tl.tensor,
    end_row: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """[M, N] of input × weight in fp32. The weight is stored as [k, n], or TRANSPOSED as [n, k]."""
    total = tl.full((M, N), 0, tl.float32)
    for depth in range(0, k, K):
        a = load_block(input, input_stride, row, depth, end_row, k, M, K, TMA)
        if TRANSPOSED:
            b = load_block(weight, weight_stride, column, depth, n, k, N, K, TMA).T
        else:
            b = load_block(weight, weight_stride, depth, column, k, n, K, N, TMA)
        total = dot(a, b, total)
    return total


@triton.jit
def store_block(
    out: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    end_row: tl.tensor,
    end_column: tl.tensor,
    values: tl.tensor,
) -> None:
    i = row + tl.arange(0, values.shape[0])[:, None]
    j = column + tl.arange(0, values.shape[1])[None, :]
    inside = (i < end_row) & (j < end_column)
    tl.store(out + i.to(tl.int64) * stride + j, rounded(values, out.dtype.element_ty), mask=inside)


@triton.jit
def with_bias(values: tl.tensor, bias: tl.tensor, column: tl.tensor, n: tl.tensor) -> tl.tensor:
    if bias is not None:
        j = column + tl.arange(0, values.shape[1])
        values += tl.load(bias + j, mask=j < n, other=0.0).to(tl.float32)[None, :]
    return values


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.new_empty(matrix.shape).copy_(matrix)


def as_stored(weight: Tensor) -> tuple[Tensor, bool]:
    """A weight [k, n] as a matrix with contiguous rows, and whether that is its transpose."""
    if weight.stride(0) == 1 and weight.stride(1) != 1:
        return weight.T, True
    return with_contiguous_rows(weight), False


class Launch:
    """The tiles, programs and loads for a GEMM of `operands` into runs of `rows` × `columns`."""

    def __init__(
        self, machine: Machine, operands: tuple[Tensor, ...], rows: tuple[int, ...], columns: int
    ) -> None:
        has_tma = machine.architecture.has_tma
        self._tma = has_tma and all(map(_suits_tma, operands))
        # Triton loads and stores 16 bytes at a time only where it knows of multiples of 16.
        wide_loads = self._tma or (not has_tma and all(map(_suits_vector_loads, operands)))
        self.tiles: Tiles
        self.tiles, programs = machine.cut(rows, columns, wide_loads and columns % 16 == 0)
        self.grid = (programs,)

    def operand(self, matrix: Tensor, rows: int, columns: int) -> tuple[Any, int]:
        """A kernel's two arguments for a matrix that it loads in blocks of `rows` × `columns`."""
        stride = matrix.stride(0)
        if not self._tma:
            return matrix, stride
        return TensorDescriptor(matrix, list(matrix.shape), [stride, 1], [rows, columns]), stride

    def weight(self, stored: Tensor, transposed: bool) -> tuple[Any, int]:
        n, k = self.tiles.n, self.tiles.k
        return self.operand(stored, n, k) if transposed else self.operand(stored, k, n)

    @property
    def options(self) -> dict[str, Any]:
        m, n, k, warps, stages, _ = self.tiles
        return {"TMA": self._tma, "M": m, "N": n, "K": k, "num_stages": stages, **threads(warps)}


def _suits_tma(matrix: Tensor) -> bool:
    stride = matrix.stride(0)
    return matrix.numel() > 0 and matrix.shape[1] <= stride and stride % 8 == 0 and _aligned(matrix)


def _suits_vector_loads(matrix: Tensor) -> bool:
    return matrix.shape[1] % 16 == 0 and matrix.stride(0) % 16 == 0 and _aligned(matrix)


def _aligned(matrix: Tensor) -> bool:
    return matrix.data_ptr() % 16 == 0
