"""The order of a layer's forward pass. Backward is its mirror image. Pure, so all ranks agree."""

import enum
import functools


class Step(enum.Enum):
    DISPATCH = enum.auto()  # a chunk's tokens leave
    RECEIVE = enum.auto()  # the peers' tokens of that chunk arrive
    UP = enum.auto()  # their first GEMM
    DOWN = enum.auto()  # the activation, the second GEMM, and the sum over this rank's experts
    RETURN = enum.auto()  # those sums leave
    COMBINE = enum.auto()  # this rank's come back
    OWN = enum.auto()  # a half of its experts run on its own tokens, which never travel
    SHARED = enum.auto()  # the caller's own work


@functools.cache
def steps(chunks: int, halves: int, one_queue: bool) -> tuple[tuple[Step, int], ...]:
    """Each with the index of its chunk or half. Own tokens hide the first and the last transfer."""
    first_half = [(Step.OWN, 0)] * (halves > 0)
    the_rest = [*[(Step.OWN, 1)] * (halves > 1), (Step.SHARED, 0)]
    indices = range(chunks)
    if not one_queue or not chunks:
        order = [(Step.DISPATCH, index) for index in indices] + first_half
        for index in indices:
            order += [(step, index) for step in (Step.RECEIVE, Step.UP, Step.DOWN, Step.RETURN)]
        return (*order, *the_rest, *((Step.COMBINE, index) for index in indices))

    # No kernel can pass a transfer that waits for the one before it, so each gets one GEMM.
    def beside(start: Step, wait: Step, index: int, work: list[tuple[Step, int]]) -> None:
        order.extend([(start, index), *work, (wait, index)] if index in indices else work)

    order = []
    beside(Step.DISPATCH, Step.RECEIVE, 0, first_half)
    for index in indices:
        beside(Step.DISPATCH, Step.RECEIVE, index + 1, [(Step.UP, index)])
        beside(Step.RETURN, Step.COMBINE, index - 1, [(Step.DOWN, index)])
    beside(Step.RETURN, Step.COMBINE, chunks - 1, the_rest)
    return tuple(order)
