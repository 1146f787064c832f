"""Small messages through the group's key-value store, for groups that cannot send from a CPU.

NCCL would connect every point-to-point channel of a peer at the first message, however small, and
hold hundreds of MiB for it until the process ends. The host would also wait for the device.
"""

import time

import torch.distributed as dist

from tp_layers.kernels.comm.peers import POLL_SECONDS, Peers
from tp_layers.kernels.errors import lost, timed_out

_FIRST_PAUSE_SECONDS = 5e-5


class StoreMessages:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._prefix: str | None = None
        self._number = 0

    def swap(self, op: str, data: bytes) -> list[bytes]:
        """Every rank's `data`, in rank order."""
        try:
            return self._swap(op, data, self._peers.group.get_group_store())
        except dist.DistError as error:
            raise lost(op, "the process group's store", error) from None

    def _swap(self, op: str, data: bytes, store: dist.Store) -> list[bytes]:
        rank = self._peers.rank
        if self._prefix is None:  # a store may outlive a group, and serve another of the same name
            self._prefix = f"tp-layers/{store.add(f'tp-layers/uses/{rank}', 1)}"
        self._number += 1
        keys = [self._key(self._number, member) for member in range(self._peers.size)]
        store.set(keys[rank], data.decode())
        self._await(op, keys, store)
        values = store.multi_get(keys)
        store.delete_key(self._key(self._number - 1, rank))  # all have read it by now
        return values

    def _await(self, op: str, keys: list[str], store: dist.Store) -> None:
        """The store's own wait would ignore Ctrl-C, and could not say who is late."""
        limit = self._peers.timeout()
        deadline = time.monotonic() + limit
        pause = _FIRST_PAUSE_SECONDS
        while not store.check(keys):
            if time.monotonic() > deadline:
                late = [rank for rank, key in enumerate(keys) if not store.check([key])]
                if late:
                    raise timed_out(op, self._peers.names(late), limit)
            time.sleep(pause)
            pause = min(1.5 * pause, POLL_SECONDS)

    def _key(self, number: int, rank: int) -> str:
        return f"{self._prefix}/{number}/{rank}"
