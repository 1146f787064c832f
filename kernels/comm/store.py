"""Small messages through the group's key-value store, for groups that cannot send from a CPU.

NCCL would connect every point-to-point channel of a peer at the first message, however small, and
hold hundreds of MiB for it until the process ends. The host would also wait for the device.
"""

import hashlib
import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from tp_layers.kernels.comm.peers import POLL_SECONDS, Peers
from tp_layers.kernels.errors import lost, timed_out

_FIRST_PAUSE_SECONDS = 5e-5


class StoreMessages:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._prefix = ""
        self._number = 0

    def swap(self, op: str, data: bytes) -> list[bytes]:
        """Every rank's `data`, in rank order."""
        try:
            return self._swap(op, data, self._peers.group.get_group_store())
        except dist.DistError as error:
            raise lost(op, "the process group's store", error) from None

    def _swap(self, op: str, data: bytes, store: dist.Store) -> list[bytes]:
        if not self._prefix:
            self._meet(op, store)
        self._number += 1
        keys = self._keys(self._number)
        store.set(keys[self._peers.rank], data.decode())
        self._await(op, store, lambda: keys)
        values = store.multi_get(keys)
        store.delete_key(self._keys(self._number - 1)[self._peers.rank])  # all have read it by now
        return values

    def _meet(self, op: str, store: dist.Store) -> None:
        """Finds a prefix that is new, since a store may outlive a group and even a restarted job.

        It is made from a random token of every rank. One that is stale makes a prefix that its
        rank never confirms, and is read again until that rank has replaced it.
        """
        hellos = [f"tp-layers/hello/{rank}" for rank in range(self._peers.size)]
        store.set(hellos[self._peers.rank], secrets.token_hex(8))
        self._await(op, store, lambda: hellos)

        def confirmations() -> list[str]:
            tokens = b"".join(store.multi_get(hellos))
            self._prefix = f"tp-layers/{hashlib.sha256(tokens).hexdigest()[:16]}"
            store.set(self._keys(0)[self._peers.rank], "")
            return self._keys(0)

        self._await(op, store, confirmations)

    def _await(self, op: str, store: dist.Store, find_keys: Callable[[], list[str]]) -> None:
        """The store's own wait would ignore Ctrl-C, and could not say who is late."""
        limit = self._peers.timeout()
        deadline = time.monotonic() + limit
        pause = _FIRST_PAUSE_SECONDS
        while not store.check(keys := find_keys()):
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if late:
                    raise timed_out(op, self._peers.names(late), limit)
            time.sleep(pause)
            pause = min(1.5 * pause, POLL_SECONDS)

    def _keys(self, number: int) -> list[str]:
        return [f"{self._prefix}/{number}/{rank}" for rank in range(self._peers.size)]
