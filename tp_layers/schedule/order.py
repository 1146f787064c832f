"""The order in which a stretch runs its stages on its chunks. Pure, so all ranks find the same.

A stage computes on one chunk, and all but the last then start a transfer that the chunk's next
stage waits for. The link carries one transfer at a time, in the order of their starts.
"""

import functools
from collections.abc import Sequence

Order = tuple[tuple[int, int], ...]  # (stage, chunk)

# The link's speed is unknown. These are its busy time over the GEMMs', and the order suits all.
_LOADS = (0.6, 1.0, 1.5)


@functools.cache
def best_order(costs: tuple[int, ...], chunks: int, one_queue: bool) -> Order:
    """`costs` has each stage's work. With `one_queue`, no kernel can pass a waiting transfer."""
    stages = len(costs)
    per_transfer = max(1, sum(costs)) / max(1, stages - 1)

    def time(order: Sequence[int]) -> float:
        return sum(makespan(order, costs, load * per_transfer, one_queue) for load in _LOADS)

    # As a stage takes its chunks in turn, the stages alone give an order. Start from a wavefront,
    # and move single steps for as long as that helps.
    diagonals = range(stages + chunks - 1)
    best = [stage for at in diagonals for stage in range(stages) if 0 <= at - stage < chunks]
    least = time(best)
    has_improved = True
    while has_improved:
        has_improved = False
        for source in range(len(best)):
            for target in range(max(0, source - 2 * stages), min(len(best), source + 2 * stages)):
                order = best.copy()
                order.insert(target, order.pop(source))
                if (taken := time(order)) < least * (1 - 1e-9):
                    best = order
                    least = taken
                    has_improved = True
    return tuple((stage, best[:at].count(stage)) for at, stage in enumerate(best))


def makespan(order: Sequence[int], costs: Sequence[int], transfer: float, one_queue: bool) -> float:
    """The time that the stages take in this order. Infinite if a chunk would skip a stage."""
    arrivals: list[list[float]] = [[] for _ in costs]  # of each stage's chunks, at the next stage
    now = link_is_free = 0.0
    for stage in order:
        if stage:
            chunk = len(arrivals[stage])
            if chunk >= len(arrivals[stage - 1]):
                return float("inf")
            now = max(now, arrivals[stage - 1][chunk])
        now += costs[stage]
        if stage < len(costs) - 1:
            begins = max(link_is_free, now)
            link_is_free = begins + transfer
            now = begins if one_queue else now
        arrivals[stage].append(link_is_free)
    return now
