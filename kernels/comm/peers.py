"""The ranks of a process group: who they are, how long to wait for them, and votes among them."""

import functools
import socket
import weakref
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.kernels import settings, torch_compat
from tp_layers.kernels.errors import CommunicationError, mismatch

POLL_SECONDS = 0.1  # how often a waiter looks at signals, its peers and the clock
TEXT_BYTES = 768  # holds any text from `encode`


class Peers(ABC):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank = 0 if group is None else group.rank()
        self.size = 1 if group is None else group.size()
        # Starting at the next rank spreads the first reads and sends over all of them.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._group = None if group is None else weakref.ref(group)
        self._global_ranks = [0] if group is None else dist.get_process_group_ranks(group)
        self._hosts: list[int] = []

    @property
    def group(self) -> dist.ProcessGroup:
        group = None if self._group is None else self._group()
        if group is None:
            raise CommunicationError("the process group has been destroyed")
        return group

    @functools.cached_property
    def device_types(self) -> list[str]:
        """Those whose tensors the group can send."""
        return torch_compat.device_types(self.group) or ["cpu"]

    @property
    def hosts(self) -> list[int]:
        """For each rank, the lowest rank on its host. All ranks first ask for this together."""
        # Not a cached_property: in Python 3.11 all groups' threads would share its one lock.
        if not self._hosts:
            names = self.exchange("finding the hosts", socket.gethostname())
            self._hosts = [names.index(name) for name in names]
        return self._hosts

    @property
    def knows_hosts(self) -> bool:
        return bool(self._hosts)

    def name(self, rank: int) -> str:
        world_rank = self._global_ranks[rank]
        return f"rank {rank}" + ("" if world_rank == rank else f" (global rank {world_rank})")

    def names(self, ranks: Iterable[int], word: str = "and") -> str:
        return f" {word} ".join(map(self.name, sorted(set(ranks))))

    def timeout(self) -> float:
        seconds = settings.timeout()
        if seconds is not None:
            return seconds
        device = torch.device("cpu" if "cpu" in self.device_types else self.device_types[0])
        return torch_compat.timeout_of(self.group, device).total_seconds()

    @abstractmethod
    def exchange(self, op: str, value: Any) -> list[Any]:
        """Every rank's `value` (small, and JSON), in rank order. The host waits for its peers."""

    def compare(self, op: str, description: str) -> None:
        """Raises on every rank unless all give the same description."""
        own = shorten(description)
        for rank, other in enumerate(self.exchange(op, own)):
            if other != own:
                raise mismatch({self.rank: own, rank: str(other)})

    def first_objection(self, op: str, objection: str | None) -> str | None:
        """Each rank gives its reason not to go on, or None. All get the lowest rank's reason."""
        votes = self.exchange(op, objection and shorten(objection))
        return next((f"{self.name(r)}: {vote}" for r, vote in enumerate(votes) if vote), None)


def shorten(text: str) -> str:
    """ASCII of a length that fits any message between ranks. Different texts stay different."""
    data = text.encode("ascii", "backslashreplace")
    if len(data) <= 700:
        return data.decode()
    return f"{data[:680].decode()}... #{zlib.crc32(data):08x}"


def encode(text: str) -> bytes:
    return shorten(text).encode() + b"\0"


def decode(data: bytes) -> str:
    return data.partition(b"\0")[0].decode()
