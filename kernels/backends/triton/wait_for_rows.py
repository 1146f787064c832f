"""Holds the stream until a round's rows have arrived, for a reader that knows no flags: cuBLAS."""

import triton
import triton.language as tl

from tp_layers.kernels.backends.triton.flags import wait_for_data
from tp_layers.kernels.backends.triton.workspace import Half


@triton.jit(do_not_specialize=["ranks"])
def wait_for_rows_kernel(page: tl.tensor, ranks: tl.tensor) -> None:
    wait_for_data(page, 0, ranks)


def wait_for_rows(half: Half) -> None:
    wait_for_rows_kernel[(1,)](half.page, half.ranks, num_warps=1)
