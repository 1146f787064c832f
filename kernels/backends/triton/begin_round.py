"""The kernel that begins a round: step 1 of protocol.py."""

import triton
import triton.language as tl
from torch import Tensor

from tp_layers.kernels.backends.triton.flags import (
    ARRIVED,
    CHECKSUM_BITS,
    LANES,
    OFFSETS,
    RELEASED,
    SENT,
    STAMP,
    STARTS,
    TIMEOUT,
    signal,
    wait,
)
from tp_layers.kernels.comm.rounds import Round


@triton.jit(do_not_specialize=["rank", "checksum", "timeout_ms", "other_is_read"])
def begin_round_kernel(
    page: tl.tensor,
    other_page: tl.tensor,
    rank: tl.tensor,
    starts: tl.tuple,
    offsets: tl.tuple,
    checksum: tl.tensor,
    timeout_ms: tl.tensor,
    other_is_read: tl.tensor,
    RANKS: tl.constexpr,
) -> None:
    previous = tl.load(page + STAMP)
    signal(page, RELEASED + rank, RANKS, previous)
    if other_is_read:
        signal(other_page, RELEASED + rank, RANKS, tl.load(other_page + STAMP))

    stamp = ((previous >> CHECKSUM_BITS) + 1) << CHECKSUM_BITS | checksum
    tl.store(page + STAMP, stamp)
    tl.store(page + ARRIVED + rank, stamp)  # this rank's own rows are ordered by its stream
    tl.store(page + SENT, 0)
    tl.store(page + TIMEOUT, timeout_ms.to(tl.int64) * 1_000_000)
    for peer in tl.static_range(RANKS):
        tl.store(page + STARTS + peer, (starts[peer] >> 4).to(tl.int32))
    for peer in tl.static_range(RANKS + 1):
        tl.store(page + OFFSETS + peer, (offsets[peer] >> 4).to(tl.int32))
    tl.debug_barrier()

    wait(page, page + RELEASED, tl.arange(0, LANES) % RANKS, previous)


def begin_round(
    page: Tensor,
    other_page: Tensor,
    other_is_read: bool,
    rank: int,
    spans: Round,
    checksum: int,
    timeout: float,
) -> None:
    """`other_is_read`: no kernel after this one reads the other half's current round."""
    starts = tuple(_disguised(span.start) for span in spans)
    offsets = (*(span.offset for span in spans), spans[-1].offset + spans[-1].rows)
    begin_round_kernel[(1,)](
        page,
        other_page,
        rank,
        starts,
        tuple(map(_disguised, offsets)),
        checksum,
        min(int(timeout * 1000), 2**31 - 1),
        int(other_is_read),
        RANKS=len(spans),
        num_warps=1,
    )


def _disguised(rows: int) -> int:
    """Triton compiles again when an integer in a tuple becomes 1, large or a multiple of 16,
    whatever `do_not_specialize` says. These are always large multiples of 16."""
    return 1 << 62 | rows << 4
