"""A network interface whose rate the benchmark sets, and plain TCP connections over it."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tp_layers.recipes.bench.timing import Variant
from tp_layers.recipes.errors import UserError

# With a smaller burst the kernel splits packets in software, which costs more than TCP does.
_BURST = "128kb"
_BLOCK_BYTES = 4 << 20  # of one system call, so that the threads rarely ask for the GIL
_CONNECTING_SECONDS = 30


class Link:
    def __init__(self, interface: str) -> None:
        self.interface = interface
        addresses = psutil.net_if_addrs().get(interface, [])
        found = [entry.address for entry in addresses if entry.family == socket.AF_INET]
        if not found:
            raise UserError(
                "the link suite limits the rate of a network interface with an IPv4 address, named "
                "by --interface. Run: scripts/two_hosts.sh none bench link --interface wire"
            )
        self.address = found[0]
        if self._is_limited():
            raise UserError(
                f"{interface} has a queueing discipline, which the link suite would replace"
            )

    def set_rate(self, bits_a_second: int | None) -> None:
        """Of what this host sends. None lifts the limit."""
        if bits_a_second is not None:
            self._tc("replace", f"root tbf rate {bits_a_second}bit burst {_BURST} latency 100ms")
        elif self._is_limited():
            self._tc("delete", "root")

    def bytes_sent(self, variant: Variant, device: torch.device) -> int:
        """In one call after the first, by the host that sends most."""

        def counter() -> int:
            dist.barrier()
            return psutil.net_io_counters(pernic=True)[self.interface].bytes_sent

        variant()
        before = counter()
        variant()
        sent = torch.tensor(counter() - before, device=device)
        dist.all_reduce(sent, dist.ReduceOp.MAX)
        return int(sent)

    def _is_limited(self) -> bool:
        return "noqueue" not in self._tc("show")

    def _tc(self, verb: str, rest: str = "") -> str:
        line = ["tc", "qdisc", verb, "dev", self.interface, *rest.split()]
        done = subprocess.run(line, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"`{' '.join(line)}` failed, and it needs root: {done.stderr.strip()}")
        return done.stdout


class Ring:
    """Each rank sends to the next one and receives from the one before, both at once."""

    def __init__(self, link: Link) -> None:
        places: list[Any] = [None] * dist.get_world_size()
        with socket.create_server((link.address, 0)) as server:
            server.settimeout(_CONNECTING_SECONDS)
            dist.all_gather_object(places, server.getsockname())
            following = places[(dist.get_rank() + 1) % len(places)]
            self._outgoing = socket.create_connection(following, _CONNECTING_SECONDS)
            self._incoming = server.accept()[0]
        self._outgoing.setblocking(True)
        self._outgoing.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._source = memoryview(bytearray(_BLOCK_BYTES))
        self._target = memoryview(bytearray(_BLOCK_BYTES))
        self._threads = ThreadPoolExecutor(2)

    @contextlib.contextmanager
    def carrying(self, size: int) -> Iterator[None]:
        """`size` bytes cross each way while the block runs. Its end waits for them."""
        transfers = [self._threads.submit(move, size) for move in (self._receive, self._send)]
        yield
        for transfer in transfers:
            transfer.result()

    def close(self) -> None:
        for connection in (self._outgoing, self._incoming):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # wakes a thread that is blocked on it
            connection.close()
        self._threads.shutdown()

    def _send(self, size: int) -> None:
        while size:
            size -= self._outgoing.send(self._source[:size])

    def _receive(self, size: int) -> None:
        while size:
            received = self._incoming.recv_into(self._target[:size], 0, socket.MSG_WAITALL)
            if not received:
                raise ConnectionResetError("a peer has left the benchmark")
            size -= received
