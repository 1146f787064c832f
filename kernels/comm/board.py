"""A page of shared memory for each CPU rank of one host: its counters, its calls and its failure.

Only that rank writes its page, except for the number of sleeping waiters beside each counter.
"""

import time

import torch

from tp_layers.kernels.comm.agreement import MOST_UNCHECKED, Agreement
from tp_layers.kernels.comm.peers import POLL_SECONDS, TEXT_BYTES, Peers, decode, encode
from tp_layers.kernels.comm.segment import Segment
from tp_layers.kernels.compute import native
from tp_layers.kernels.errors import (
    BackendUnavailableError,
    ConnectionLostError,
    PeerFailedError,
    timed_out,
)

# Byte offsets in a page. PUBLISHED, RELEASED and STEPPED are the `shm` backend's.
_ANNOUNCED, PUBLISHED, RELEASED, _FAILED, STEPPED = range(0, 640, 128)
_FAILURE = 1024
_DESCRIPTIONS = 2048
_PAGE = 16384
# A rank that announces call n has checked n − MOST_UNCHECKED. So its peers have announced that one,
# and have checked n − 2 × MOST_UNCHECKED, whose place is then free.
_PLACES = 2 * MOST_UNCHECKED


class Board(Agreement):
    def __init__(self, peers: Peers) -> None:
        """Raises BackendUnavailableError on all ranks if they cannot share memory."""
        super().__init__(peers)
        if objection := peers.first_objection("setting up shared memory", native.WHY_MISSING):
            raise BackendUnavailableError(objection)
        self._segment = Segment(peers, _PAGE, _PAGE)
        self._memory = self._segment.memory
        self._base = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self._own_page = peers.rank * _PAGE

    def publish(self, counter: int, value: int) -> None:
        """A peer that sees the value also sees all that this rank has written before."""
        native.lib.publish(self._base + self._own_page + counter, value)

    def addresses(self, counter: int) -> tuple[int, int]:
        """For native code: the first rank's counter, and the bytes from each rank's to the next."""
        return self._base + counter, _PAGE

    def wait(self, op: str, peer: int, counter: int, value: int) -> None:
        address = self._base + peer * _PAGE + counter
        if native.lib.wait(address, value, POLL_SECONDS):
            return
        limit = self._peers.timeout()
        deadline = time.monotonic() + limit - POLL_SECONDS
        while not native.lib.wait(address, value, POLL_SECONDS):
            # A peer that published and then exited is no problem, so the counters are read last.
            dead = [other for other in self._peers.peers if not self._segment.is_alive(other)]
            failed = self._failed()
            late = [p for p in sorted(self._peers.peers) if not self._reached(p, counter, value)]
            for other in late:
                if other in dead and other not in failed:
                    name = self._peers.name(other)
                    raise ConnectionLostError(
                        f"{op}: {name} has died, exited or destroyed the group"
                    )
            for other in late:
                if other in failed:
                    raise PeerFailedError(f"{op}: {self._failure_of(other)}")
            if late and time.monotonic() > deadline:
                raise timed_out(op, self._peers.names(late), limit)

    def announce_failure(self, reason: str) -> None:
        self._write(self._own_page + _FAILURE, encode(reason))
        self.publish(_FAILED, 1)

    def failure(self) -> str | None:
        return next(map(self._failure_of, self._failed()), None)

    def _send(self, op: str, description: bytes) -> int:
        place = _DESCRIPTIONS + self.number % _PLACES * TEXT_BYTES
        self._write(self._own_page + place, description)
        self.publish(_ANNOUNCED, self.number)
        return place

    def _differing(self, op: str, number: int, own: bytes, ticket: int) -> dict[int, bytes]:
        others = {}
        for peer in self._peers.peers:
            self.wait(op, peer, _ANNOUNCED, number)
            if self._read(peer * _PAGE + ticket, len(own)) != own:
                others[peer] = self._read(peer * _PAGE + ticket)
        return others

    def _reached(self, peer: int, counter: int, value: int) -> bool:
        return native.lib.wait(self._base + peer * _PAGE + counter, value, 0)

    def _failed(self) -> list[int]:
        return [peer for peer in self._peers.peers if self._reached(peer, _FAILED, 1)]

    def _failure_of(self, peer: int) -> str:
        return f"{self._peers.name(peer)} failed: {decode(self._read(peer * _PAGE + _FAILURE))}"

    def _write(self, at: int, text: bytes) -> None:
        self._memory[at : at + len(text)] = text

    def _read(self, at: int, size: int = TEXT_BYTES) -> bytes:
        return self._memory[at : at + size]
