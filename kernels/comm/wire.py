"""All that connects the ranks of one group. Backends send through it.

| Between        | Data                      | Descriptions of calls | Setting up    |
|----------------|---------------------------|-----------------------|---------------|
| CPUs, one host | shared memory, or sockets | the board             | gloo          |
| CPU hosts      | sockets, or else gloo     | beside the data       | gloo          |
| Accelerators   | NCCL or HCCL              | not sent              | gloo or store |
"""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels.comm import p2p
from tp_layers.kernels.comm.agreement import Agreement, Dispute, MessageAgreement
from tp_layers.kernels.comm.board import Board
from tp_layers.kernels.comm.peers import Peers
from tp_layers.kernels.comm.pending import DONE, Pending
from tp_layers.kernels.comm.sockets import Sockets
from tp_layers.kernels.comm.store import StoreMessages
from tp_layers.kernels.errors import BackendUnavailableError, CommunicationError, warn_once

_Result = TypeVar("_Result")
_MESSAGE_BYTES = 2048


class Wire(Peers):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__(group)
        self._p2p = p2p.PointToPoint(self)
        self._store = StoreMessages(self)
        self.agreement: Agreement | None = None  # from the first call on a CPU
        self.board: Board | None = None
        self.why_no_board = ""
        self.sockets: Sockets | None = None
        self._has_tried_sockets = False
        self._unposted: Pending[object] = DONE

    # Setting up. All ranks call these together.

    def exchange(self, op: str, value: Any, after_failures: bool = False) -> list[Any]:
        """`after_failures`: a peer that has announced one will still answer."""
        self.agree()  # or a peer that is in another call would never answer
        data = json.dumps(value).encode()
        assert len(data) <= _MESSAGE_BYTES, "callers shorten their messages"
        if "cpu" in self.device_types:
            failure = None if after_failures else self._failure
            post = functools.partial(self._p2p.post, tag=p2p.CONTROL_TAG, failure=failure)
            answers = p2p.start_swap(self, post, op, data, _MESSAGE_BYTES).wait()
        else:
            answers = self._store.swap(op, data)
        return [json.loads(answer.rstrip(b"\0")) for answer in answers]

    def open_agreement(self, op: str) -> Agreement:
        self.exchange(op, None)  # so that a missing rank is reported with the op's name
        try:
            self.agreement = self.board = Board(self)
            return self.agreement
        except BackendUnavailableError as error:
            self.why_no_board = str(error)
        self.open_sockets()
        if self.sockets is not None:
            self.agreement = MessageAgreement(self, self.sockets.swap)
        else:  # gloo cannot drop a description that gets no answer, so none may follow a dispute
            post = functools.partial(self._p2p.post, tag=p2p.AGREEMENT_TAG)
            self.agreement = MessageAgreement(self, functools.partial(p2p.start_swap, self, post))
            self.agreement.most_unchecked = 1
        return self.agreement

    def open_sockets(self) -> None:
        if self._has_tried_sockets:
            return
        try:
            self.sockets = Sockets(self)
        except BackendUnavailableError as error:
            warn_once(f"CPU ranks send through the process group, which is slower: {error}")
        self._has_tried_sockets = True

    def restart(self, op: str) -> None:
        """Starts afresh, after the ranks have left different things under way."""
        had_sockets = self.sockets is not None
        number = self.number
        self.agreement = None
        # After this, no peer needs the old board and sockets.
        if len(set(self.exchange(op, number, after_failures=True))) > 1:
            raise CommunicationError(
                f"{op}: the ranks had started unequally many transfers when they found that they "
                "disagree, so they cannot tell which of their later calls belong together"
            )
        self._disconnect()
        self.open_agreement(op)
        if had_sockets:
            self.open_sockets()

    # Sending.

    @property
    def number(self) -> int:
        """Of the latest call on a CPU."""
        return 0 if self.agreement is None else self.agreement.number

    @property
    def dispute(self) -> Dispute | None:
        return None if self.agreement is None else self.agreement.dispute

    def announce(self, op: str, description: bytes) -> None:
        """Begins a call on a CPU."""
        (self.agreement or self.open_agreement(op)).announce(op, description)

    def flush(self) -> None:
        """For a call that has announced itself, and may neither send nor wait for a while."""
        if self.sockets is not None:
            self.sockets.flush()

    def agree(self, number: int | None = None) -> None:
        """Raises unless all ranks have made the same calls up to that one, or the latest."""
        if self.agreement is not None:
            self.agreement.check(self.agreement.number if number is None else number)

    def post(self, op: str, sends: p2p.Messages, receives: p2p.Messages) -> Pending[None]:
        """Two ranks' messages meet in order, and empty tensors do not travel."""
        if self.sockets is None or not all(tensor.is_cpu for _, tensor in (*sends, *receives)):
            self.prepare_launch()
            return self._p2p.post(op, sends, receives, failure=self._failure)
        self.catch_up()
        moving = self.sockets.post(op, sends, receives)
        return Pending(functools.partial(self.agree, self.number)).then(lambda _: moving.wait())

    def prepare_launch(self) -> None:
        """Before anything goes to the process group, which cannot take back a mismatched call."""
        self.catch_up()
        self.agree()

    def track(
        self, op: str, work: dist.Work, tensors: tuple[Tensor, ...], polled: bool
    ) -> Pending[None]:
        return self._p2p.track(op, work, tensors, polled, self._failure)

    def deferred(self, rest: Callable[[], _Result]) -> Pending[_Result]:
        """For the part of a transfer that has yet to post messages.

        It runs when it is waited for, or before the next transfer posts. So messages leave in the
        order in which their transfers were started, whenever each rank may wait.
        """
        self.catch_up()

        def finish() -> _Result:
            self._unposted = DONE
            return rest()

        pending = Pending(finish)
        self._unposted = pending
        return pending

    def catch_up(self) -> None:
        while self._unposted is not DONE:
            self._unposted.wait()

    # Ending.

    def drop_all(self) -> None:
        """No transfer goes on, and until `restart` none can begin."""
        self._unposted = DONE
        if self.sockets is not None:
            self.sockets.drop_all()

    def announce_failure(self, reason: str) -> None:
        """Ends all transfers. Peers that wait for this rank get the reason."""
        self._unposted = DONE
        for channel in (self.board, self.sockets):
            if channel is not None:
                channel.announce_failure(reason)

    def abandon(self, reason: str) -> None:
        """`announce_failure`, for good."""
        self.announce_failure(reason)
        if self.agreement is not None and self.board is None and self.sockets is None:
            with contextlib.suppress(RuntimeError):
                self._p2p.hang_up()

    def close(self) -> None:
        self._disconnect()
        self._p2p.close()

    def _disconnect(self) -> None:
        if self.sockets is not None:
            self.sockets.close()
        self.agreement = self.board = self.sockets = None
        self._has_tried_sockets = False
        self._unposted = DONE

    def _failure(self) -> str | None:
        channel = self.board or self.sockets
        return None if channel is None else channel.failure()
