"""compute/int8.py's `pack` and `unpack` as one pass each. The tensor cores do the rotation."""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from tp_layers.kernels.compute.int8 import BLOCK, largest_value, packed_width
from tp_layers.kernels.compute.triton.intrinsics import dot, rounded

_BLOCKS = 64  # for each program


@triton.jit
def rotation(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    bits = (row & (column % 4 * 16 + column // 4)) ^ (row & (row >> 3))
    bits ^= bits >> 3
    return (1 - 2 * ((bits ^ (bits >> 1) ^ (bits >> 2)) & 1)).to(tl.float32)


@triton.jit
def locate(
    rows: tl.tensor, width: tl.tensor, row_bytes: tl.tensor, M: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's M blocks: their rows and columns, and where their codes and scales lie."""
    across = (width + N - 1) // N
    index = tl.program_id(0) * M + tl.arange(0, M)
    row, block = (index // across).to(tl.int64)[:, None], (index % across)[:, None]
    column = block * N + tl.arange(0, N)[None, :]
    return (
        row,
        column,
        row < rows,
        row * row_bytes + column,
        row * row_bytes + across * N + 2 * block,
    )


@triton.jit(do_not_specialize=["rows"])
def pack_kernel(
    values: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    row, column, exists, codes, scales = locate(rows, width, row_bytes, M, N)
    x = tl.load(values + row * width + column, exists & (column < width), 0.0)
    lane = tl.arange(0, N)
    matrix = (rotation(lane[:, None], lane[None, :]) / N).to(x.dtype)
    if x.dtype == tl.float32:
        y = tl.dot(x, matrix, input_precision="ieee")
    else:
        y = dot(x, matrix, tl.full((M, N), 0, tl.float32))
    # As bits, NaN is larger than Inf, and Inf than any number.
    peak = tl.max(y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    step = peak.to(tl.float32, bitcast=True) * (1 / 127)
    scale = tl.maximum((step.to(tl.int32, bitcast=True) + 0xFFFF) >> 16, 0x80)  # bf16's bits
    inverse = 1 / (scale << 16).to(tl.float32, bitcast=True)
    # Adding 1.5 × 2^23 rounds to an integer, which is then the sum's lowest byte.
    tl.store(
        packed + codes, (y * inverse + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8), exists
    )
    scale = tl.where(peak >= 0x7F800000, 0x7FC0, scale)
    tl.store((packed + scales).to(tl.pointer_type(tl.int16)), scale.to(tl.int16), exists)


@triton.jit(do_not_specialize=["rows", "count"])
def unpack_kernel(
    terms: tl.tensor,
    count: tl.tensor,
    term_stride: tl.tensor,
    own: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    largest: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    row, column, exists, codes, scales = locate(rows, width, row_bytes, M, N)
    inside, lane = exists & (column < width), tl.arange(0, N)
    matrix = rotation(lane[None, :], lane[:, None]).to(tl.float16)  # which holds any code exactly
    total = tl.full((M, N), 0, tl.float32)
    if own is not None:
        total = tl.load(own + row * width + column, inside, 0.0).to(tl.float32)
    for _ in range(count):
        x = dot(
            tl.load(terms + codes, exists, 0).to(tl.float16), matrix, tl.full((M, N), 0, tl.float32)
        )
        scale = tl.load((terms + scales).to(tl.pointer_type(tl.int16)), exists, 0)
        x *= (scale.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        total += tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))
        terms += term_stride
    if bias is not None:
        total += tl.load(bias + column, column < width, 0.0).to(tl.float32)
    tl.store(out + row * width + column, rounded(total, out.dtype.element_ty), inside)


def pack(values: Tensor, packed: Tensor) -> None:
    grid, sizes = _tiling(values)
    with _device_of(values):
        pack_kernel[grid](values, packed, *sizes, M=_BLOCKS, N=BLOCK)


def unpack(terms: Tensor, out: Tensor, own: Tensor | None, bias: Tensor | None) -> None:
    grid, sizes = _tiling(out)
    operands = terms, len(terms), terms.stride(0), own, bias, out
    with _device_of(out):
        unpack_kernel[grid](*operands, *sizes, largest_value(out.dtype), M=_BLOCKS, N=BLOCK)


def _device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton launches on the current device, where torch's kernels follow their operands."""
    is_current = not tensor.is_cuda or torch.cuda.current_device() == tensor.device.index
    return nullcontext() if is_current else torch.cuda.device(tensor.device)


def _tiling(values: Tensor) -> tuple[tuple[int], tuple[int, int, int]]:
    rows, width = values.shape
    programs = triton.cdiv(rows * triton.cdiv(width, BLOCK), _BLOCKS)
    return (programs,), (
        rows,
        width,
        packed_width(width),
    )
