"""What ptx.py does on a GPU, for Triton's interpreter. It runs kernels as Python, and these too."""

import time

import triton.language as tl


def load_acquire(words: tl.tensor) -> tl.tensor:
    return tl.atomic_add(words, 0, sem="acquire", scope="sys")


def store_release(words: tl.tensor, values: tl.tensor) -> None:
    tl.atomic_xchg(words, values, sem="release", scope="sys")


def fence_before_tma() -> None:
    pass  # the interpreter has one path to memory


def nanoseconds() -> tl.tensor:
    time.sleep(0.001)  # only waiting loops ask, and the peer may need this core
    return tl.full([], time.monotonic_ns(), tl.int64)


def give_up(reports: tl.tensor, troubles: tl.tensor) -> None:
    if tl.max(troubles) > 0:
        tl.store(reports, troubles, mask=troubles > 0)
        raise RuntimeError("a kernel gave up on a peer")


def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The interpreter would multiply bf16's bits as integers."""
    return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")


def rounded(values: tl.tensor, dtype: tl.dtype) -> tl.tensor:
    """The interpreter truncates to bf16, where a GPU rounds to the nearest, and ties to even."""
    if dtype != tl.bfloat16:
        return values.to(dtype)
    bits = values.to(tl.uint32, bitcast=True)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return tl.where(values == values, nearest, 0x7FFF).to(tl.uint16).to(dtype, bitcast=True)
