"""The protocol of `shm`: ranks take rounds together, over two alternating halves of a workspace.

In round t a rank writes into half t % 2, sets its counter to t, and reads what a peer wrote once
that peer's counter has reached t. It begins round t only when every counter has reached t − 1.
A peer that has published t − 1 has finished reading t − 2, so nothing is overwritten in use,
and no acknowledgements are needed.

A description of the call travels with every round. All ranks read all descriptions, so they
all drop a call on which any two differ, after the same round, and stay in step.
"""

import time

import torch

from tp_layers.kernels.backends.shm.segment import Segment
from tp_layers.kernels.comm.wire import Wire, shorten
from tp_layers.kernels.compute import native
from tp_layers.kernels.errors import CommunicationError, mismatch, timed_out

# Each rank has a control page, with these byte offsets. Only that rank writes it, except for the
# number of sleeping waiters beside each flag.
_PAGE = 4096
_COUNTER, _FAILED, _FAILURE, _DESCRIPTIONS = 0, 128, 1024, 2048
_TEXT_BYTES = 1024

_POLL_SECONDS = 0.1  # how often a waiter looks at signals, its peers and the clock


def encode(text: str) -> bytes:
    return shorten(text).encode() + b"\0"


class Lockstep:
    def __init__(self, wire: Wire, workspace_bytes: int) -> None:
        self._wire = wire
        header = wire.size * _PAGE
        self._segment = Segment(wire, header, workspace_bytes)
        self._memory = self._segment.memory
        with torch.inference_mode(False):
            everything = torch.frombuffer(self._memory, dtype=torch.uint8)
            self.halves = everything[header:].view(2, -1)
        self._base = everything.data_ptr()
        self._round = self.half = 0
        self._unheard: list[int] = []  # peers not yet seen to reach this round
        self._op, self._description = "", b""

    def begin(self, op: str, description: bytes) -> int:
        """Starts a round, and returns the half that is free to write."""
        self._op = op
        for peer in self._unheard:  # a dropped call skipped waiting for these
            self._await(peer)
        self._unheard = self._wire.peers.copy()
        self._round += 1
        self.half = self._round % 2
        self._description = description
        self._write(self._description_at(self._wire.rank), description)
        return self.half

    def publish(self) -> None:
        native.lib.publish(self._base + self._wire.rank * _PAGE + _COUNTER, self._round)

    def wait(self, peer: int) -> None:
        """Returns when `peer`'s part of this round can be read."""
        self._await(peer)
        self._unheard.remove(peer)
        at = self._description_at(peer)
        if self._memory[at : at + len(self._description)] != self._description:
            raise mismatch({self._wire.rank: self._description[:-1].decode(), peer: self._read(at)})

    def wait_for_all(self) -> None:
        for peer in self._wire.peers:
            self.wait(peer)

    def announce_failure(self, reason: str) -> None:
        page = self._wire.rank * _PAGE
        self._write(page + _FAILURE, encode(reason))
        native.lib.publish(self._base + page + _FAILED, 1)

    def _await(self, peer: int) -> None:
        counter = self._base + peer * _PAGE + _COUNTER
        if native.lib.wait(counter, self._round, _POLL_SECONDS):
            return
        limit = self._wire.timeout()
        deadline = time.monotonic() + limit - _POLL_SECONDS
        while not native.lib.wait(counter, self._round, _POLL_SECONDS):
            if trouble := self._trouble():
                raise CommunicationError(f"{self._op}: {trouble}")
            if time.monotonic() > deadline and (late := self._late()):
                raise timed_out(self._op, " and ".join(map(self._wire.name, late)), limit)

    def _reached(self, peer: int, flag: int, value: int) -> bool:
        return native.lib.wait(self._base + peer * _PAGE + flag, value, 0)

    def _late(self) -> list[int]:
        return [p for p in sorted(self._wire.peers) if not self._reached(p, _COUNTER, self._round)]

    def _trouble(self) -> str | None:
        # A peer that published and then exited is no problem, so the counters are read last.
        dead = [peer for peer in self._wire.peers if not self._segment.is_alive(peer)]
        failed = [peer for peer in self._wire.peers if self._reached(peer, _FAILED, 1)]
        late = self._late()
        for peer in late:
            if peer in dead and peer not in failed:
                return f"{self._wire.name(peer)} has died, exited or destroyed the group"
        for peer in late:
            if peer in failed:
                return f"{self._wire.name(peer)} failed: {self._read(peer * _PAGE + _FAILURE)}"
        return None

    def _description_at(self, rank: int) -> int:
        return rank * _PAGE + _DESCRIPTIONS + self.half * _TEXT_BYTES

    def _write(self, at: int, text: bytes) -> None:
        self._memory[at : at + len(text)] = text

    def _read(self, at: int) -> str:
        return self._memory[at : at + _TEXT_BYTES].partition(b"\0")[0].decode()
