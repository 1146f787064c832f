"""The process group's own transfers, with waits that name the peer and yield to Ctrl-C."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.comm.peers import POLL_SECONDS, Peers
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.errors import CommunicationError, lost, timed_out

DATA_TAG, CONTROL_TAG, AGREEMENT_TAG, _HANG_UP_TAG = range(0x7470_0000, 0x7470_0004)  # not users'

Messages = Sequence[tuple[int, Tensor]]  # each with its peer
Post = Callable[[str, Messages, Messages], Pending[None]]  # takes the op, sends and receives
Failure = Callable[[], str | None] | None  # asks whether a peer has announced one, and why


class _Transfer:
    """Works in flight. Holds their tensors until they have left or arrived."""

    def __init__(self, op: str, timeout: float, tensors: object) -> None:
        self.op = op
        self.timeout = timeout
        self.tensors = tensors
        self.works: list[tuple[str, dist.Work]] = []  # each with its peer's name
        self.error: CommunicationError | None = None

    def order_stream(self) -> None:
        for _, work in self.works:
            work.wait()
        if self.error is not None:
            raise self.error

    def block(self, done: threading.Event) -> None:
        """After a failure it still waits for the rest, or their peers would be stuck."""
        for who, work in self.works:
            start = time.monotonic()
            try:
                work.wait(timedelta(seconds=self.timeout))
            except RuntimeError as error:
                self.fail(who, error, time.monotonic() - start)
                done.set()
        done.set()

    def fail(self, who: str, cause: Exception, waited: float = 0) -> None:
        if self.error is None and waited > 0.95 * self.timeout:
            self.error = timed_out(self.op, who, self.timeout)
        elif self.error is None:
            self.error = lost(self.op, who, cause)

    def wait_until(self, done: threading.Event, failure: Failure) -> None:
        while self.error is None and not done.wait(POLL_SECONDS):
            self._check_peers(failure)
        if self.error is not None:
            raise self.error

    def poll(self, failure: Failure) -> None:
        """For a gloo collective, whose wait may time out and be repeated. It needs no thread."""
        ((who, work),) = self.works
        start = time.monotonic()
        while not work.is_completed():
            if time.monotonic() - start > self.timeout:
                raise timed_out(self.op, who, self.timeout)
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=POLL_SECONDS))
            if not work.is_completed():
                self._check_peers(failure)
        try:
            work.wait()
        except RuntimeError as error:
            self.fail(who, error, time.monotonic() - start)
        if self.error is not None:
            raise self.error

    def _check_peers(self, failure: Failure) -> None:
        if failure is not None and (reason := failure()):
            raise CommunicationError(f"{self.op}: {reason}")


_Job = tuple[_Transfer, threading.Event]


def _block_on_each(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        with torch.inference_mode():  # some waits write the output, maybe an inference tensor
            job[0].block(job[1])
        del job  # its works would keep a destroyed group's sockets open


class PointToPoint:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._waiter: threading.Thread | None = None

    def post(
        self,
        op: str,
        sends: Messages,
        receives: Messages,
        tag: int = DATA_TAG,
        failure: Failure = None,
        timeout: float | None = None,
    ) -> Pending[None]:
        """Starts them all. Two ranks' messages meet in order, and empty tensors do not travel."""
        group = self._peers.group
        on_cpu = all(tensor.is_cpu for _, tensor in (*sends, *receives))
        batches: dict[str, list[dist.P2POp]] = {}
        # gloo sends only when the receiver has said that it is ready. If that notice came after
        # the receiver's own data on their connection, the link would run one way at a time.
        for operation, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in messages:
                if tensor.numel():
                    who = self._peers.name(peer) if _posts_peer_by_peer(on_cpu) else "a peer"
                    message = dist.P2POp(operation, tensor, group=group, tag=tag, group_peer=peer)
                    batches.setdefault(who, []).append(message)
        blocks = on_cpu and bool(batches)
        limit = (timeout or self._peers.timeout()) if blocks else 0
        transfer = _Transfer(op, limit, (sends, receives))
        for who, batch in batches.items():
            try:
                transfer.works += [(who, work) for work in dist.batch_isend_irecv(batch)]
            except RuntimeError as error:
                transfer.fail(who, error)  # the other peers still get theirs
        return self._watch(transfer, failure) if blocks else Pending(transfer.order_stream)

    def track(
        self, op: str, work: dist.Work, tensors: tuple[Tensor, ...], polled: bool, failure: Failure
    ) -> Pending[None]:
        """For a collective on these tensors that was started with `async_op=True`."""
        if not tensors[0].is_cpu:
            transfer = _Transfer(op, 0, tensors)
            transfer.works.append(("its peers", work))
            return Pending(transfer.order_stream)
        transfer = _Transfer(op, self._peers.timeout(), tensors)
        transfer.works.append((self._peers.names(self._peers.peers, "or"), work))
        if polled:
            return Pending(lambda: transfer.poll(failure))
        return self._watch(transfer, failure)

    def hang_up(self) -> None:
        """Peers that wait for this rank get an error: after a timeout, gloo closes everything."""
        never = [(peer, torch.zeros(1, device="cpu")) for peer in self._peers.peers]
        self.post("hanging up", [], never, _HANG_UP_TAG, timeout=0.5)

    def close(self) -> None:
        self._jobs.put(None)
        if self._waiter is not None and self._waiter is not threading.current_thread():
            self._waiter.join(POLL_SECONDS)

    def _watch(self, transfer: _Transfer, failure: Failure) -> Pending[None]:
        # gloo's wait ignores signals and cannot be polled. So another thread calls it, and this
        # one waits for an Event, which Ctrl-C can interrupt.
        if self._waiter is None:
            self._waiter = threading.Thread(
                target=_block_on_each, args=(self._jobs,), name="tp-layers", daemon=True
            )
            self._waiter.start()
        done = threading.Event()
        self._jobs.put((transfer, done))
        return Pending(lambda: transfer.wait_until(done, failure))


def _posts_peer_by_peer(on_cpu: bool) -> bool:
    """With a batch for each peer, gloo can say which one failed. NCCL and HCCL would deadlock."""
    return on_cpu


def start_swap(peers: Peers, post: Post, op: str, data: bytes, size: int) -> Pending[list[bytes]]:
    """Every rank's `data`, padded with zeros to `size` bytes, in rank order."""
    memory = bytearray(data.ljust(size, b"\0") * peers.size)
    rows = torch.frombuffer(memory, dtype=torch.uint8).split(size)
    sends = [(peer, rows[peers.rank]) for peer in peers.peers]
    receives = [(peer, rows[peer]) for peer in peers.peers]
    starts = range(0, len(memory), size)
    return post(op, sends, receives).then(
        lambda _: [bytes(memory[at : at + size]) for at in starts]
    )
