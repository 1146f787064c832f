"""The few operations that differ between a GPU and the interpreter: here, the GPU's.

Triton's own atomics will not do for the flags, because PCIe carries no atomics between GPUs.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def load_acquire(words: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "ld.acquire.sys.global.b64 $0, [$1];",
        "=l,l",
        [words.to(tl.int64)],
        dtype=tl.int64,
        is_pure=False,
        pack=1,
    )


@triton.jit
def store_release(words: tl.tensor, values: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0;",
        "=r,l,l",
        [words.to(tl.int64), values],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def fence_before_tma() -> None:
    """The tensor memory accelerator reads memory by a path that an acquire does not order."""
    tl.inline_asm_elementwise(
        "fence.proxy.async.global; mov.b32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def nanoseconds() -> tl.tensor:
    return globaltimer()


@triton.jit
def give_up(reports: tl.tensor, troubles: tl.tensor) -> None:
    """Where a trouble is not 0: reports it, gives the host a second to log it, and traps.

    After a trap nothing runs on this process's GPU again, so no one can see a wrong number.
    """
    tl.inline_asm_elementwise(
        """{
        .reg .pred p;
        .reg .u64 now, until;
        setp.eq.u64 p, $2, 0;
        @p bra FINE;
        st.relaxed.sys.global.b64 [$1], $2;
        fence.acq_rel.sys;
        mov.u64 until, %globaltimer;
        add.u64 until, until, 1000000000;
        LINGER:
        mov.u64 now, %globaltimer;
        setp.lt.u64 p, now, until;
        @p bra LINGER;
        trap;
        FINE:
        mov.b32 $0, 0;
        }""",
        "=r,l,l",
        [reports.to(tl.int64), troubles.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total)


@triton.jit
def rounded(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return values.to(dtype)
