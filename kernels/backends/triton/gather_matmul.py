"""Gather + GEMM: one launch multiplies every rank's rows, while copy engines bring them."""

import triton
import triton.language as tl
from torch import Tensor

from tp_layers.kernels.backends.triton.flags import span_of, wait_for_data
from tp_layers.kernels.backends.triton.gemm import (
    Launch,
    as_stored,
    corner,
    multiply_tile,
    store_block,
    with_bias,
)
from tp_layers.kernels.backends.triton.workspace import Half
from tp_layers.kernels.compute.triton.intrinsics import fence_before_tma


@triton.jit(do_not_specialize=["rank", "ranks"])
def gather_matmul_kernel(
    page: tl.tensor,
    rank: tl.tensor,
    ranks: tl.tensor,
    gathered: tl.tensor,
    gathered_stride: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TRANSPOSED: tl.constexpr,
    TMA: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    # Tiles are numbered through all ranks' rows: this rank's, then the peers' as they arrive.
    tile = tl.program_id(0)
    for step in range(ranks):
        source = (rank + step) % ranks
        rows, start, offset = span_of(page, source, 1)
        tiles = (rows + M - 1) // M * ((n + N - 1) // N)
        # The first program waits for every peer, so that none is missed for having no rows.
        if tile < tiles or tl.program_id(0) == 0:
            wait_for_data(page, source, 1)
            if TMA:
                fence_before_tma()
        while tile < tiles:
            row, column = corner(tile, rows, n, M, N)
            total = multiply_tile(
                gathered, gathered_stride, offset + row, offset + rows,
                weight, weight_stride, column, n, k, TRANSPOSED, TMA, M, N, K,
            )  # fmt: skip
            total = with_bias(total, bias, column, n)
            store_block(out, n, start + row, column, start + rows, n, total)
            tile += tl.num_programs(0)
        tile -= tiles


def gather_matmul(half: Half, weight: Tensor, out: Tensor, bias: Tensor | None) -> None:
    """out[the round's rows] = gathered weight + bias"""
    (k, n), (stored, transposed) = weight.shape, as_stored(weight)
    launch = Launch(half.machine, (half.gathered, stored), half.rows, n)
    gather_matmul_kernel[launch.grid](
        half.page,
        half.rank,
        half.ranks,
        *launch.operand(half.gathered, launch.tiles.m, launch.tiles.k),
        *launch.weight(stored, transposed),
        bias,
        out,
        n,
        k,
        TRANSPOSED=transposed,
        **launch.options,
    )
