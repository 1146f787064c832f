"""A process group's own transport, with waits that name the peer and yield to Ctrl-C."""

import contextlib
import functools
import json
import queue
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels import settings
from tp_layers.kernels.errors import CommunicationError, ConnectionLostError, mismatch, timed_out

_DATA_TAG, _CONTROL_TAG, _ROLL_CALL_TAG = range(0x7470_0000, 0x7470_0003)  # far from users' tags
_MESSAGE_BYTES = 2048
_SPELL = timedelta(seconds=0.1)  # between two looks at signals

Messages = Sequence[tuple[int, Tensor]]  # each with its peer


class Transfer:
    """Messages in flight. Holds their tensors until they have left or arrived."""

    def __init__(
        self, op: str, timeout: float, tensors: object, works: list[tuple[str, dist.Work]]
    ) -> None:
        self._op, self._timeout, self._tensors = op, timeout, tensors
        self.works = works  # each with the name of its peer, for error messages
        self.done: threading.Event | None = None  # set by the thread that waits on gloo
        self._error: CommunicationError | None = None

    def wait(self) -> None:
        """On an accelerator this orders the current stream and does not block the host."""
        if self.done is None:
            for _, work in self.works:
                work.wait()
        elif self._error is None:
            self.done.wait()
        if self._error is not None:
            raise self._error

    def block(self) -> None:
        """Runs on the waiting thread. After a failure it still waits for the other messages,
        because their peers would be stuck without them."""
        assert self.done is not None
        for who, work in self.works:
            start = time.monotonic()
            try:
                work.wait(timedelta(seconds=self._timeout))
            except RuntimeError as error:
                self.fail(who, error, late=time.monotonic() - start > 0.95 * self._timeout)
                self.done.set()
        self.done.set()

    def fail(self, who: str, cause: Exception, late: bool = False) -> None:
        lost = ConnectionLostError(f"{self._op}: lost the connection to {who} ({cause})")
        self._error = self._error or (timed_out(self._op, who, self._timeout) if late else lost)


class _PolledTransfer(Transfer):
    """A gloo collective that runs by itself, and whose wait may time out and be repeated.

    So this thread can wait in short spells, which saves waking another one.
    """

    def wait(self) -> None:
        ((who, work),), deadline = self.works, time.monotonic() + self._timeout
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise timed_out(self._op, who, self._timeout)
            with contextlib.suppress(RuntimeError):
                work.wait(_SPELL)
        try:
            work.wait()
        except RuntimeError as error:
            self.fail(who, error, late=time.monotonic() > deadline - 0.05 * self._timeout)
        if self._error is not None:
            raise self._error


def _block_on_each(transfers: "queue.SimpleQueue[Transfer | None]") -> None:
    while (transfer := transfers.get()) is not None:
        with torch.inference_mode():  # some waits write the output, maybe an inference tensor
            transfer.block()
        del transfer  # its works would keep a destroyed group's sockets open


class Wire:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        # Starting at the next rank spreads the first reads and sends over all of them.
        self.peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        self._group = None if group is None else weakref.ref(group)
        self._global_ranks = [0] if group is None else dist.get_process_group_ranks(group)
        self.device: torch.device | None = None  # of the latest call
        self._transfers: queue.SimpleQueue[Transfer | None] = queue.SimpleQueue()
        self._waiter: threading.Thread | None = None
        self.closers: list[Callable[[], None]] = []  # of other connections between these ranks

    @property
    def group(self) -> dist.ProcessGroup:
        if self._group is None or (group := self._group()) is None:
            raise CommunicationError("the process group has been destroyed")
        return group

    @property
    def control_device(self) -> torch.device:
        """Where small messages between the ranks live."""
        types = [device.type for device in self.group._device_types]
        if not types or "cpu" in types:
            return torch.device("cpu")
        if self.device is not None and self.device.type in types:
            return self.device
        return torch.device(types[0], torch.accelerator.current_device_index())

    @functools.cached_property
    def hosts(self) -> list[int]:
        """For each rank, the lowest rank on its host. All ranks first ask for this together."""
        names = self.exchange("finding the hosts", socket.gethostname())
        return [names.index(name) for name in names]

    @property
    def knows_hosts(self) -> bool:
        return "hosts" in vars(self)

    def name(self, rank: int) -> str:
        world_rank = self._global_ranks[rank]
        return f"rank {rank}" + ("" if world_rank == rank else f" (global rank {world_rank})")

    def timeout(self) -> float:
        if (seconds := settings.timeout()) is not None:
            return seconds
        try:
            backend: Any = self.group._get_backend(self.control_device)
            return backend.options._timeout.total_seconds()
        except (AttributeError, RuntimeError):  # private, and not every backend has it
            return dist.default_pg_timeout.total_seconds()

    def post(
        self,
        op: str,
        sends: Messages,
        receives: Messages,
        tag: int = _DATA_TAG,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts them all. Two ranks' messages meet in order, and empty tensors do not travel."""
        group, on_cpu = self.group, all(tensor.is_cpu for _, tensor in (*sends, *receives))
        batches: dict[str, list[dist.P2POp]] = {}
        # The send goes first. A receive makes the peer's data arrive, and gloo's I/O thread spins
        # on that for as long as this thread holds the connection to send.
        for operation, messages in ((dist.isend, sends), (dist.irecv, receives)):
            for peer, tensor in messages:
                if tensor.numel():
                    who = self.name(peer) if _posts_peer_by_peer(on_cpu) else "a peer"
                    message = dist.P2POp(operation, tensor, group=group, tag=tag, group_peer=peer)
                    batches.setdefault(who, []).append(message)
        watched = on_cpu and bool(batches)
        transfer = Transfer(
            op, timeout or (self.timeout() if watched else 0), (sends, receives), []
        )
        for who, batch in batches.items():
            try:
                transfer.works += [(who, work) for work in dist.batch_isend_irecv(batch)]
            except RuntimeError as error:
                transfer.fail(who, error)  # the other peers still get theirs
        return self._watch(transfer) if watched else transfer

    def track(
        self, op: str, work: dist.Work, tensors: tuple[Tensor, ...], polled: bool
    ) -> Transfer:
        """For a collective on these tensors that was started with `async_op=True`."""
        if not tensors[0].is_cpu:
            return Transfer(op, 0, tensors, [("its peers", work)])
        who = " or ".join(map(self.name, sorted(self.peers)))
        if polled:
            return _PolledTransfer(op, self.timeout(), tensors, [(who, work)])
        return self._watch(Transfer(op, self.timeout(), tensors, [(who, work)]))

    def exchange(self, op: str, value: Any) -> list[Any]:
        """Every rank's `value` (small, and JSON), in rank order."""
        text = json.dumps(value).encode()
        assert len(text) <= _MESSAGE_BYTES, "callers shorten their messages"
        own = torch.frombuffer(bytearray(text.ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        table = own.to(self.control_device).repeat(self.size, 1)
        self._post_to_all(op, table, _CONTROL_TAG).wait()
        return [json.loads(bytes(row)) for row in table.tolist()]

    def compare(self, op: str, description: str) -> None:
        """Raises on every rank unless all give the same description."""
        own = shorten(description)
        for rank, other in enumerate(self.exchange(op, own)):
            if other != own:
                raise mismatch({self.rank: own, rank: str(other)})

    def roll_call(self, seconds: float) -> Transfer:
        """Asks whether every peer has got here too: the transfer completes if all do in time.

        Otherwise it times out in the background. That makes gloo close this rank's connections,
        so peers that wait for it elsewhere get an error instead of hanging.
        """
        self._close_others()
        answers = torch.zeros(self.size, 1, device="cpu")
        return self._post_to_all(
            "a roll call", answers, _ROLL_CALL_TAG, min(seconds, self.timeout())
        )

    def first_objection(self, op: str, objection: str | None) -> str | None:
        """Each rank gives its reason not to go on, or None. All get the lowest rank's reason."""
        votes = self.exchange(op, objection and shorten(objection))
        return next((f"{self.name(r)}: {vote}" for r, vote in enumerate(votes) if vote), None)

    def close(self) -> None:
        self._close_others()
        self._transfers.put(None)
        if self._waiter is not None and self._waiter is not threading.current_thread():
            self._waiter.join(0.1)

    def _close_others(self) -> None:
        while self.closers:
            self.closers.pop()()

    def _post_to_all(
        self, op: str, table: Tensor, tag: int, timeout: float | None = None
    ) -> Transfer:
        """Sends this rank's row of `table` to every peer, and receives theirs."""
        sends = [(peer, table[self.rank]) for peer in self.peers]
        return self.post(op, sends, [(peer, table[peer]) for peer in self.peers], tag, timeout)

    def _watch(self, transfer: Transfer) -> Transfer:
        # gloo's wait ignores signals and cannot be polled. So another thread calls it, and this
        # one waits for an Event, which Ctrl-C can interrupt.
        if self._waiter is None:
            self._waiter = threading.Thread(
                target=_block_on_each, args=(self._transfers,), name="tp-layers", daemon=True
            )
            self._waiter.start()
        transfer.done = threading.Event()
        self._transfers.put(transfer)
        return transfer


def _posts_peer_by_peer(on_cpu: bool) -> bool:
    """With a batch for each peer, gloo can say which one failed. NCCL and HCCL would deadlock."""
    return on_cpu


def shorten(text: str) -> str:
    """ASCII of a length that fits any message between ranks."""
    return text.encode("ascii", "backslashreplace").decode()[:700]
