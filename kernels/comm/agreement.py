"""CPU ranks tell each other what every call is, and check that before they trust its data.

Calls are numbered. A description leaves when its call starts, and nobody waits for the peers' then.
All ranks read all descriptions in order, so all find the same first call on which any two differ.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from tp_layers.kernels.comm.peers import TEXT_BYTES, Peers, decode
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.errors import RankMismatchError, mismatch

MOST_UNCHECKED = 8  # a rank that is this many calls ahead waits for its peers


class Dispute(NamedTuple):
    number: int
    error: RankMismatchError


class Agreement(ABC):
    most_unchecked = MOST_UNCHECKED

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.number = 0  # of the latest call
        self.dispute: Dispute | None = None  # from that call on, nothing that travels is valid
        self._unchecked: deque[tuple[int, str, bytes, Any]] = deque()

    def announce(self, op: str, description: bytes) -> None:
        """Begins the next call. `description` comes from `encode`."""
        if len(self._unchecked) >= self.most_unchecked:
            self.check(self._unchecked[0][0])
        self.number += 1
        self._unchecked.append((self.number, op, description, self._send(op, description)))

    def check(self, last: int) -> None:
        """Waits until all peers have begun the calls up to `last`, and raises if any differs."""
        while self._unchecked and self._unchecked[0][0] <= last:
            number, op, own, ticket = self._unchecked.popleft()
            others = self._differing(op, number, own, ticket)
            if others:
                peer = min(others)
                error = mismatch({self._peers.rank: decode(own), peer: decode(others[peer])})
                self.dispute = Dispute(number, error)
                self._unchecked.clear()
        if self.dispute is not None and self.dispute.number <= last:
            raise RankMismatchError(*self.dispute.error.args)

    @abstractmethod
    def _send(self, op: str, description: bytes) -> Any:
        """Returns a ticket for `_differing`."""

    @abstractmethod
    def _differing(self, op: str, number: int, own: bytes, ticket: Any) -> dict[int, bytes]:
        """Waits for all peers' descriptions, and gives those that are not `own`."""


class MessageAgreement(Agreement):
    def __init__(
        self, peers: Peers, swap: Callable[[str, bytes, int], Pending[list[bytes]]]
    ) -> None:
        super().__init__(peers)
        self._swap = swap

    def _send(self, op: str, description: bytes) -> Any:
        return self._swap(op, description, TEXT_BYTES)

    def _differing(self, op: str, number: int, own: bytes, ticket: Any) -> dict[int, bytes]:
        return {rank: text for rank, text in enumerate(ticket.wait()) if not text.startswith(own)}
