"""The kernels' side of protocol.py: reading a page, waiting for flags and setting them."""

import triton
import triton.language as tl

from tp_layers.kernels.backends.triton import protocol
from tp_layers.kernels.backends.triton.protocol import Trouble, Word
from tp_layers.kernels.compute.triton.intrinsics import (
    give_up,
    load_acquire,
    nanoseconds,
    store_release,
)

# A kernel can read only those globals that are constexpr.
STAMP = tl.constexpr(Word.STAMP.value)
TIMEOUT = tl.constexpr(Word.TIMEOUT.value)
REPORT = tl.constexpr(Word.REPORT.value)
SENT = tl.constexpr(Word.SENT.value)
PAGES = tl.constexpr(Word.PAGES.value)
STARTS = tl.constexpr(Word.STARTS.value)
OFFSETS = tl.constexpr(Word.OFFSETS.value)
ARRIVED = tl.constexpr(Word.ARRIVED.value)
RELEASED = tl.constexpr(Word.RELEASED.value)
LATE = tl.constexpr(Trouble.LATE.value)
OTHER_CALL = tl.constexpr(Trouble.OTHER_CALL.value)
FAILED = tl.constexpr(Trouble.FAILED.value)
PAGE_BYTES = tl.constexpr(protocol.PAGE_BYTES)
CHECKSUM_BITS = tl.constexpr(protocol.CHECKSUM_BITS)
ABANDONED = tl.constexpr(protocol.ABANDONED)
# A warp handles all ranks' flags in one instruction. Spare lanes repeat a rank.
LANES = tl.constexpr(32)


@triton.jit
def span_of(page: tl.tensor, first: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """This round's rows of `count` ranks from `first` on: (rows, start, offset), as in a Span."""
    offset = tl.load(page + OFFSETS + first).to(tl.int32)
    rows = tl.load(page + OFFSETS + first + count).to(tl.int32) - offset
    return rows, tl.load(page + STARTS + first).to(tl.int32), offset


@triton.jit
def data_of(page: tl.tensor, rank: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A pointer to the data of `rank`'s half."""
    data = (tl.load(page + PAGES + rank) + PAGE_BYTES).to(tl.pointer_type(dtype))
    return tl.multiple_of(data, 16)


@triton.jit
def wait(page: tl.tensor, flags: tl.tensor, peers: tl.tensor, stamp: tl.tensor) -> None:
    """Returns when flags[peers] all hold `stamp`. Otherwise it gives up, and never returns."""
    reports = tl.load(page + REPORT).to(tl.pointer_type(tl.int64)) + peers
    lowest = stamp >> CHECKSUM_BITS << CHECKSUM_BITS  # this round, with any checksum
    seen = load_acquire(flags + peers)
    if tl.max(seen != stamp):
        deadline = nanoseconds() + tl.load(page + TIMEOUT)
        # Warps read the clock at different times, so it must not decide who leaves the loop.
        while tl.min(seen) < lowest:
            give_up(reports, tl.where((seen < lowest) & (nanoseconds() > deadline), LATE, 0))
            seen = load_acquire(flags + peers)
        seen = load_acquire(flags + peers)  # CUDA does not promise to copy a word in one piece
        wrong = (seen >= lowest) & (seen % ABANDONED != stamp)
        give_up(reports, tl.where(wrong, tl.where(seen >= ABANDONED, FAILED, OTHER_CALL), 0))
    tl.debug_barrier()  # what one thread has acquired, all may now read


@triton.jit
def wait_for_data(page: tl.tensor, first: tl.tensor, count: tl.tensor) -> None:
    """Waits for what `count` ranks from `first` on have sent in this round."""
    peers = first + tl.arange(0, LANES) % count
    wait(page, page + ARRIVED, peers, tl.load(page + STAMP))


@triton.jit
def signal(page: tl.tensor, flag: tl.tensor, ranks: tl.tensor, stamp: tl.tensor) -> None:
    """Sets one word of this page on every rank, after all that this program has written."""
    pages = tl.load(page + PAGES + tl.arange(0, LANES) % ranks)
    tl.debug_barrier()
    store_release(pages.to(tl.pointer_type(tl.int64)) + flag, stamp)


@triton.jit
def finish_sending(page: tl.tensor, rank: tl.tensor, ranks: tl.tensor) -> None:
    """Every program calls this after its last store to a peer. The last to come tells the peers."""
    tl.debug_barrier()
    before = tl.atomic_add(page + SENT, 1, sem="acq_rel", scope="sys")
    if before == tl.num_programs(0) - 1:
        signal(page, ARRIVED + rank, ranks, tl.load(page + STAMP))
