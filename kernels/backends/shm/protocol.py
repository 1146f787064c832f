"""The protocol of `shm`: ranks take numbered rounds together, in the quarters of one workspace.

A round leases the next quarter, or the next half if it needs that much. Its place follows from the
rounds before it alone, so all ranks find the same, whenever each of them waits. A rank

    1. finishes its own rounds that still hold that place, and waits until its peers have too,
    2. writes its part, and sets its PUBLISHED counter to the round's number,
    3. later, and in the order of the rounds: checks that all ranks agree on the call, reads a
       peer's part once that peer has published the round, and sets its RELEASED counter.

A peer finishes the old rounds at the latest when it begins this one, so step 1 cannot deadlock.
Ranks that disagree on a call may write anywhere but over an earlier round, and nobody reads that.
An LSTM's whole time loop is step 3 of one round; compute/native/time_loop.c has its turns.
"""

import functools
from collections import deque
from collections.abc import Callable

import torch

from tp_layers.kernels.comm.board import PUBLISHED, RELEASED, STEPPED
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.segment import Segment
from tp_layers.kernels.comm.wire import Wire

QUARTERS = 4


class Rounds:
    def __init__(self, wire: Wire, workspace_bytes: int) -> None:
        self._wire = wire
        self._segment = Segment(wire, workspace_bytes)
        with torch.inference_mode(False):
            self.memory = torch.frombuffer(self._segment.memory, dtype=torch.uint8)
        self.quarter_bytes = len(self.memory) // QUARTERS
        self.restart()

    def restart(self) -> None:
        """With a new board, whose counters are 0."""
        assert self._wire.board is not None
        self._board = self._wire.board
        self._number = 0
        self._released = 0
        self._next = 0
        self._turns = 0
        self._holders = [0] * QUARTERS  # the latest round in each
        self._open: deque[tuple[str, int, Callable[[], None]]] = deque()

    def begin(self, op: str, quarters: int) -> int:
        """Returns the first of 1 or 2 quarters, which are now free to write."""
        self._wire.catch_up()
        first = (self._next + self._next % quarters) % QUARTERS
        self._next = first + quarters
        holder = max(self._holders[first], self._holders[self._next - 1])
        if self._released < holder:
            self._finish_up_to(holder)
        for peer in self._wire.peers:
            self._board.wait(op, peer, RELEASED, holder)
        self._number += 1
        self._holders[first] = self._holders[self._next - 1] = self._number
        return first

    def publish(self, op: str, read: Callable[[], None]) -> Pending[None]:
        """Ends this rank's writing. `read` is all that will look at the round."""
        number = self._number
        self._board.publish(PUBLISHED, number)
        self._open.append((op, self._board.number, read))
        return Pending(functools.partial(self._finish_up_to, number))

    def wait(self, peer: int) -> None:
        """For `read`: returns when that peer's part of its round is there."""
        op, call, _ = self._open[0]
        self._board.check(call)
        self._board.wait(op, peer, PUBLISHED, self._released + 1)

    def take_turns(self, op: str, turns: int) -> tuple[Callable[[int], None], tuple[int, int, int]]:
        """For a `read` in which the ranks go on writing: a Lockstep's `wait` and `counters`."""
        first = self._turns
        self._turns += turns

        def wait(taken: int) -> None:
            for peer in self._wire.peers:
                self._board.wait(op, peer, STEPPED, first + taken)

        return wait, (*self._board.addresses(STEPPED), first)

    def _finish_up_to(self, last: int) -> None:
        while self._released < last:
            _, _, read = self._open[0]
            read()
            self._open.popleft()
            self._released += 1
            self._board.publish(RELEASED, self._released)
