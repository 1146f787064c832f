"""Messages between CPU ranks, over TCP connections of their own.

gloo sends a message only after a handshake, which queues behind the data going the other way, and
passes it through threads that compete with the GEMMs. Here a message leaves when it is posted. The
calling thread writes and reads the sockets itself, and the kernel's buffers carry the data while
it computes. What is too large for those is moved on now and then by a thread.

Bytes have no boundaries: two ranks must post the same sizes in the same order.
"""

import contextlib
import ctypes
import itertools
import os
import select
import socket
import threading
import time
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from tp_layers.kernels import tracks
from tp_layers.kernels.comm.connect import connect
from tp_layers.kernels.comm.p2p import Messages
from tp_layers.kernels.comm.peers import POLL_SECONDS, TEXT_BYTES, Peers, decode, encode
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.errors import CommunicationError, PeerFailedError, lost, timed_out

_SPIN_SECONDS = 1e-3  # before a waiter sleeps, since waking takes as long as an LSTM's step
_BUFFERED_BYTES = 64 << 10  # what the kernel takes in without being read, at the least
_PUMP_SECONDS = 4e-3  # each round costs the GEMMs a switch of threads
_BATCH = 16  # messages in one system call
_Bytes = ctypes.c_char * (1 << 40)  # ctypes would make a new class for every other length


@dataclass(slots=True)
class _Message:
    peer: int
    owner: object  # of the memory, which `rest` does not keep
    rest: memoryview  # what has yet to leave, or to arrive
    op: str = ""
    posted: int = 0  # for a timeline


@dataclass(slots=True)
class _Way:
    """One direction of one connection."""

    peer: int
    connection: socket.socket
    event: int  # POLLOUT or POLLIN
    queue: deque[_Message]  # oldest first
    error: OSError | None = None

    def move(self) -> int:
        """As many bytes as go without waiting."""
        moved = 0
        try:
            while self.queue and self.error is None:
                views = [message.rest for message in itertools.islice(self.queue, _BATCH)]
                if self.event == select.POLLOUT:
                    count = self.connection.sendmsg(views)
                else:
                    count = self.connection.recvmsg_into(views)[0]
                if not count:
                    raise ConnectionResetError("it has died, exited or destroyed the group")
                moved += count
                for view in views:
                    self.queue[0].rest = view[count:]
                    count -= len(view)
                    if count < 0:
                        return moved
                    message = self.queue.popleft()
                    if message.posted and self.event == select.POLLIN:
                        tracks.note(f"from rank {self.peer}", message.op, message.posted)
        except BlockingIOError:
            pass
        except OSError as error:
            self.error = error.with_traceback(None)
        return moved


class Sockets:
    def __init__(self, peers: Peers) -> None:
        """Raises BackendUnavailableError on all ranks if any two cannot connect."""
        self._peers = peers
        # A second connection carries only a failing rank's reason, which cannot queue behind data.
        data, self._sidelines = connect(peers, 2)
        self._connections = [*data.values(), *self._sidelines.values()]
        for connection in self._connections:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sending = {p: _Way(p, c, select.POLLOUT, deque()) for p, c in data.items()}
        self._receiving = {p: _Way(p, c, select.POLLIN, deque()) for p, c in data.items()}
        self._ways = [*self._sending.values(), *self._receiving.values()]
        self._lock = threading.RLock()  # of the queues. A waiter keeps it, and moves them itself
        self._has_backlog = threading.Event()
        self._is_closed = False
        self._pumper = threading.Thread(target=self._pump, name="tp-layers", daemon=True)

    def swap(self, op: str, data: bytes, size: int) -> Pending[list[bytes]]:
        """Every rank's `data`, padded to `size` bytes. It leaves with the next message or wait."""
        texts = [bytearray(size) for _ in range(self._peers.size)]
        texts[self._peers.rank][: len(data)] = data
        own = []
        with self._lock:
            for peer in self._peers.peers:
                for ways, rank in ((self._sending, self._peers.rank), (self._receiving, peer)):
                    own.append(_Message(peer, None, memoryview(texts[rank])))
                    ways[peer].queue.append(own[-1])

        def finish() -> list[bytes]:
            self._finish(op, own)
            return list(map(bytes, texts))

        return Pending(finish)

    def flush(self) -> None:
        """Sends what the kernel takes."""
        with self._lock:
            for way in self._sending.values():
                way.move()

    def post(self, op: str, sends: Messages, receives: Messages) -> Pending[None]:
        own = []
        now = 0 if tracks.spans is None else time.time_ns()
        with self._lock:
            for ways, messages in ((self._sending, sends), (self._receiving, receives)):
                for peer, tensor in messages:
                    if tensor.nbytes:
                        own.append(_Message(peer, tensor, _memory_of(tensor), op, now))
                        ways[peer].queue.append(own[-1])
            self.flush()
            if not self._has_backlog.is_set() and self._needs_pump():
                self._has_backlog.set()
                if self._pumper.ident is None:
                    self._pumper.start()
        return Pending(lambda: self._finish(op, own))

    def drop_all(self) -> None:
        """No posted tensor is touched any more. The connections are of no further use."""
        with self._lock:
            for way in self._ways:
                way.queue.clear()
                way.error = ConnectionAbortedError("this rank has dropped its transfers")

    def announce_failure(self, reason: str) -> None:
        for connection in self._sidelines.values():
            with contextlib.suppress(OSError):
                connection.send(encode(reason))
        self.close()

    def failure(self) -> str | None:
        for peer, words in self._last_words().items():
            if words:
                return f"{self._peers.name(peer)} failed: {words}"
        return None

    def close(self) -> None:
        """Peers that wait for this rank get an error at once."""
        self._is_closed = True
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.drop_all()
        self._has_backlog.set()  # ends the pump
        self.release_descriptors()

    def release_descriptors(self) -> None:
        """All that a forked child may do. Its copies would hide its parent's death."""
        for connection in self._connections:
            connection.close()

    def _finish(self, op: str, messages: list[_Message]) -> None:
        with self._lock:
            start = time.monotonic()
            began = 0 if tracks.spans is None else time.time_ns()
            while late := {message.peer for message in messages if message.rest}:
                # All queues move, or two ranks could each wait for room in the other's buffer.
                busy = [way for way in self._ways if way.queue and way.error is None]
                if sum(way.move() for way in busy):
                    continue
                self._check_connections(op, messages)
                waited = time.monotonic() - start
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                elif not _sleep_on(busy) and waited > (limit := self._peers.timeout()):
                    raise timed_out(op, self._peers.names(late), limit)
            if began:
                tracks.note("waits", op, began)

    def _check_connections(self, op: str, messages: list[_Message]) -> None:
        """A peer that has done its part and then exited is no problem."""
        for way in self._ways:
            if way.error is not None and any(m.rest and m.peer == way.peer for m in messages):
                raise self._explain(op, way)

    def _explain(self, op: str, way: _Way) -> CommunicationError:
        if not self._is_closed:  # its last words may be a moment behind
            _sleep_on([_Way(way.peer, self._sidelines[way.peer], select.POLLIN, deque())])
            if words := self._last_words().get(way.peer):
                return PeerFailedError(f"{op}: {self._peers.name(way.peer)} failed: {words}")
        return lost(op, self._peers.name(way.peer), way.error)

    def _last_words(self) -> dict[int, str]:
        words = {}
        for peer, connection in self._sidelines.items():
            with contextlib.suppress(OSError):
                words[peer] = decode(connection.recv(TEXT_BYTES, socket.MSG_PEEK))
        return words

    def _needs_pump(self) -> bool:
        if any(way.queue and way.error is None for way in self._sending.values()):
            return True
        return any(
            way.error is None and sum(len(message.rest) for message in way.queue) > _BUFFERED_BYTES
            for way in self._receiving.values()
        )

    def _pump(self) -> None:
        while self._has_backlog.wait() and not self._is_closed:
            time.sleep(_PUMP_SECONDS)
            with self._lock:
                for way in self._ways:
                    way.move()
                if not self._needs_pump() and not self._is_closed:
                    self._has_backlog.clear()


def _memory_of(tensor: Tensor) -> memoryview:
    assert tensor.is_contiguous()
    return memoryview(_Bytes.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def _sleep_on(ways: list[_Way]) -> bool:
    """Until one of them can move, or for a short while. True in the first case."""
    events: dict[socket.socket, int] = {}
    for way in ways:
        events[way.connection] = events.get(way.connection, 0) | way.event
    poller = select.poll()
    for connection, mask in events.items():
        poller.register(connection, mask)
    return bool(poller.poll(1000 * POLL_SECONDS))
