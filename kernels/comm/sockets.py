"""A TCP connection between every two CPU ranks, for an LSTM's many messages in a row.

gloo passes each message through threads of its own, after a handshake. While the cores compute,
that takes several times as long as a small LSTM step. Here the calling thread writes and reads the
sockets itself, and the kernel's buffers carry a message while it computes. Only a message too large
for those gets a thread, which empties and fills them now and then.

The ranks connect as gloo's do, at the address that gloo uses. A listener lives only until its peers
have connected, and takes only those who know a secret that has travelled through the group.
"""

import contextlib
import ctypes
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.comm.wire import Messages, Wire, shorten
from tp_layers.kernels.errors import ConnectionLostError, mismatch, timed_out, warn_once

_CONNECTING_SECONDS = 5.0
_SPIN_SECONDS = 1e-3  # before a waiter sleeps, since waking takes as long as a step
_POLL_MS = 100  # how often a sleeper looks at the clock
_BUFFERED_BYTES = 128 << 10  # what the kernel takes in without being read, at the least
_PUMP_SECONDS = 1e-3
_TEXT_BYTES = 704
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


@dataclass(slots=True)
class _Message:
    tensor: Tensor  # kept, since `rest` does not own its memory
    rest: memoryview  # what has yet to leave, or to arrive


class Sockets:
    """`post` is that of `Wire`."""

    def __init__(self, wire: Wire, connections: dict[int, socket.socket]) -> None:
        self._wire, self._connections, self._pid = weakref.proxy(wire), connections, os.getpid()
        # For each peer and each way, the messages under way, oldest first.
        self._queues = {
            (p, sends): deque[_Message]() for p in connections for sends in (True, False)
        }
        self._lock = threading.RLock()  # of the queues. A waiter keeps it, and moves them itself
        self._is_pumping = False
        for connection in connections.values():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def post(self, op: str, sends: Messages, receives: Messages) -> "_Transfer":
        own, is_large = [], False
        with self._lock:
            for way, messages in ((True, sends), (False, receives)):
                for peer, tensor in messages:
                    if size := tensor.nbytes:
                        assert tensor.is_contiguous()
                        memory = (ctypes.c_char * size).from_address(tensor.data_ptr())
                        own.append(
                            (peer, message := _Message(tensor, memoryview(memory).cast("B")))
                        )
                        self._queues[peer, way].append(message)
                        is_large |= size > _BUFFERED_BYTES
                        if way:
                            self._move(op, peer, way)
            if is_large and not self._is_pumping:
                self._is_pumping = True
                threading.Thread(target=self._pump, name="tp-layers", daemon=True).start()
        return _Transfer(self, op, own)

    def compare(self, op: str, description: str) -> None:
        """As `Wire.compare`. Bytes have no boundaries here, so every call begins so."""
        rank, own = self._wire.rank, shorten(description)
        texts = bytearray(own.encode().ljust(_TEXT_BYTES) * self._wire.size)
        table = torch.frombuffer(texts, dtype=torch.uint8).view(-1, _TEXT_BYTES)
        peers = list(self._connections)
        self.post(op, [(p, table[rank]) for p in peers], [(p, table[p]) for p in peers]).wait()
        for peer in peers:
            other = texts[peer * _TEXT_BYTES : (peer + 1) * _TEXT_BYTES].decode().rstrip()
            if other != own.rstrip():
                raise mismatch({rank: own, peer: other})

    def finish(self, op: str, messages: list[tuple[int, _Message]]) -> None:
        with self._lock:
            self._finish(op, messages)

    def _finish(self, op: str, messages: list[tuple[int, _Message]]) -> None:
        start = time.monotonic()
        while late := [peer for peer, message in messages if message.rest]:
            # All queues move, or two ranks could each wait for room in the other's buffer.
            busy = [key for key, queue in self._queues.items() if queue]
            if sum(self._move(op, *key) for key in busy):
                continue
            if (waited := time.monotonic() - start) < _SPIN_SECONDS:
                os.sched_yield()
                continue
            if waited > (limit := self._wire.timeout()):
                raise timed_out(op, " and ".join(map(self._wire.name, sorted({*late}))), limit)
            poller = select.poll()
            for peer, connection in self._connections.items():
                events = select.POLLOUT * ((peer, True) in busy) | select.POLLIN * (
                    (peer, False) in busy
                )
                if events:
                    poller.register(connection, events)
            poller.poll(_POLL_MS)

    def close(self) -> None:
        """Peers that wait for this rank get an error at once."""
        if os.getpid() != self._pid:  # a forked child must leave its parent's alone
            return
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with self._lock:
            for connection in self._connections.values():
                connection.close()

    def _pump(self) -> None:
        """Runs on a thread until the queues are empty. A waiter meets any error again."""
        while True:
            time.sleep(_PUMP_SECONDS)
            with self._lock:
                try:
                    for key in self._queues:
                        self._move("", *key)
                    self._is_pumping = any(self._queues.values())
                except (ConnectionLostError, ReferenceError):
                    self._is_pumping = False
                if not self._is_pumping:
                    return

    def _move(self, op: str, peer: int, sends: bool) -> int:
        """As many bytes as go without waiting."""
        queue, connection, moved = self._queues[peer, sends], self._connections[peer], 0
        try:
            while queue:
                rest = queue[0].rest
                if not (count := connection.send(rest) if sends else connection.recv_into(rest)):
                    raise ConnectionResetError("it has failed, exited or refused a call")
                queue[0].rest, moved = rest[count:], moved + count
                if count < len(rest):
                    break
                queue.popleft()
        except BlockingIOError:
            pass
        except OSError as error:
            who = self._wire.name(peer)
            raise ConnectionLostError(f"{op}: lost the connection to {who} ({error})") from None
        return moved


@dataclass(slots=True)
class _Transfer:
    sockets: Sockets
    op: str
    messages: list[tuple[int, _Message]]

    def wait(self) -> None:
        self.sockets.finish(self.op, self.messages)


_opened = weakref.WeakKeyDictionary[Wire, Sockets | None]()


def sockets_of(wire: Wire, op: str) -> Sockets | None:
    """None on all ranks if any two cannot connect. All ranks call this together."""
    if wire not in _opened:
        sockets = _opened[wire] = _connect(wire, op)
        if sockets is not None:
            reference = weakref.ref(wire)

            def close() -> None:
                sockets.close()
                if (owner := reference()) is not None:
                    del _opened[owner]

            wire.closers.append(close)
    return _opened[wire]


def _connect(wire: Wire, op: str) -> Sockets | None:
    """Each rank calls the lower ones, and then answers the higher ones."""
    connections: dict[int, socket.socket] = {}
    secret, place, problem = secrets.token_hex(16), None, None
    with contextlib.ExitStack() as always, contextlib.ExitStack() as on_failure:
        try:
            family, address = _own_address(wire)
            server = socket.create_server((address, 0), family=family, backlog=wire.size)
            always.enter_context(server).settimeout(_CONNECTING_SECONDS)
            place = server.getsockname()[:2]
        except OSError as error:
            problem = str(error)
        invitations = wire.exchange(op, [place, secret])

        def call() -> None:
            for peer, (place, secret) in enumerate(invitations[: wire.rank]):
                connection = socket.create_connection(tuple(place), _CONNECTING_SECONDS)
                connections[peer] = on_failure.enter_context(connection)
                connection.sendall(_greeting(secret, wire.rank))

        def answer() -> None:
            expected = {_greeting(secret, peer): peer for peer in range(wire.rank + 1, wire.size)}
            while expected:
                connection = on_failure.enter_context(server.accept()[0])
                connection.settimeout(_CONNECTING_SECONDS)
                greeting = connection.recv(len(_greeting(secret, 0)), socket.MSG_WAITALL)
                if greeting not in expected:
                    raise ConnectionError("a stranger has connected")
                connections[expected.pop(greeting)] = connection

        objection = wire.first_objection(op, problem)
        for step in (call, answer):
            if objection is None:
                try:
                    step()
                except OSError as error:
                    problem = str(error)
                objection = wire.first_objection(op, problem)
        if objection is None:
            on_failure.pop_all()
            return Sockets(wire, connections)
    warn_once(f"an LSTM's messages go through the process group, which is slower: {objection}")
    return None


def _greeting(secret: str, rank: int) -> bytes:
    return f"{secret}{rank:8}".encode()


def _own_address(wire: Wire) -> tuple[socket.AddressFamily, str]:
    """That of GLOO_SOCKET_IFNAME's first interface, or else of the host's name."""
    transport = os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")
    if "gloo" not in dist.get_backend_config(wire.group) or transport != "TCP":
        raise OSError("the group does not run on gloo's plain TCP")
    if not (interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        family, *_, place = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)[0]
        return family, str(place[0])
    import fcntl  # not on every system

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", interface.encode()))
    return socket.AF_INET, socket.inet_ntoa(reply[20:24])
