"""One process group's calls, and keeping its ranks in step through failures.

After any failure, either all ranks have dropped the same call, with the transfers that they had
started since, and the group goes on; or the group is marked as failed, all its transfers end, and
it refuses at once. One rank's call never pairs with another's next.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tp_layers.kernels import settings
from tp_layers.kernels.backends import registry
from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.comm.call import COMPRESSIBLE, Call, Op
from tp_layers.kernels.comm.peers import encode, shorten
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import BackendUnavailableError, CommunicationError, RankMismatchError
from tp_layers.kernels.runtime.open_transfers import OpenTransfers
from tp_layers.kernels.runtime.pool import BackendPool
from tp_layers.kernels.runtime.request import Request
from tp_layers.kernels.runtime.trial import Operands, Trial
from tp_layers.kernels.stats import count

_Result = TypeVar("_Result")
Work = Callable[..., _Result]  # work(backend, call, *operands)


class _Choice(NamedTuple):
    backend: Backend
    call: Call
    counted: list[tuple[str, str]]  # its keys in `stats()`


class Communicator:
    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.wire = Wire(process_group)
        self.backends = BackendPool(self.wire)
        self._open = OpenTransfers()
        self._is_forked = False
        _alive.add(self)
        # One thread at a time starts or waits. Others wait for the lock. The thread that holds it
        # passes, as a signal handler would, and finds the group busy.
        self._lock = threading.RLock()
        self._busy = False
        self._failure: str | None = None
        self._has_refused = False  # and has yet to hear what the peers did
        self._on_cpu: bool | None = None  # the latest call
        self._chosen: dict[Request, _Choice] = {}
        self._codecs: dict[tuple[object, ...], set[str | None]] = {}

    def run(self, request: Request, work: Work[_Result], operands: Operands) -> _Result:
        """Chooses the backend, and returns work(backend, call, *operands)."""
        if self.wire.size == 1:
            return self._alone(request, work, operands)
        return self._guarded(request.call.op, self._run, request, work, operands)

    def start(
        self, request: Request, work: Work[Pending[_Result]], operands: Operands, is_scheduled: bool
    ) -> Pending[_Result]:
        """`run`, for work that starts a transfer. Other calls may come before its wait."""
        if self.wire.size == 1:
            return self._alone(request, work, operands)
        return self._guarded(request.call.op, self._start, request, work, operands, is_scheduled)

    def refuse(self, error: Exception) -> None:
        """Takes the place of a call with a bad argument, so that the peers need not wait for it."""
        if self.wire.size == 1 or self._is_forked:
            return
        with self._lock:
            if not self._busy:  # else the peers are in the interrupted call, and expect no other
                with contextlib.suppress(Exception):  # the caller's error says more
                    self._guarded("a refused call", self._refuse, f"refused its arguments: {error}")

    def close(self) -> None:
        self._failure = "the process group has been destroyed"
        self._chosen.clear()
        self._open.clear()
        self.backends.close()
        self.wire.close()

    # The failure protocol.

    def _guarded(self, op: str, step: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._is_forked:
            raise CommunicationError("a forked child cannot use its parent's process group")
        with self._lock:
            if self._busy:
                raise RuntimeError(
                    f"{op}: this thread is in the middle of another call on the same group. "
                    "A signal handler should set a flag, and leave the work to the training loop"
                )
            if self._failure is not None:
                raise CommunicationError(f"{op}: this group failed earlier: {self._failure}")
            try:
                self._busy = True
                try:
                    return step(*arguments)
                except RankMismatchError:
                    self._drop_disputed()
                    raise
            except (BackendUnavailableError, RankMismatchError):  # on all ranks, so they go on
                raise
            except BaseException as failure:
                self._fail(f"{type(failure).__name__}: {failure}")
                raise
            finally:
                self._busy = False

    def _drop_disputed(self) -> None:
        dispute = self.wire.dispute
        if dispute is not None:
            self._open.end_from(*dispute)
            self.wire.drop_all()

    def _settle(self, op: str) -> None:
        """Before a call: whatever the earlier ones have left undecided."""
        if self._has_refused:
            self._has_refused = False
            with contextlib.suppress(RankMismatchError):  # its caller has had an error already
                self.wire.agree()
        if self.wire.dispute is not None:
            self._drop_disputed()
            self.backends.restart(op)
        if self._open.entries:
            self._open.end_dropped(op)
            self.wire.catch_up()

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        self.backends.abandon(self._failure)
        self._open.clear()

    def _refuse(self, reason: str) -> None:
        op = "a refused call"
        self._settle(op)
        on_cpu = self._on_cpu
        if on_cpu is None:  # before any call, only the group says where its ranks compute
            backends = dist.get_backend_config(self.wire.group).split(",")
            on_cpu = all(backend.endswith("gloo") for backend in backends)
        if on_cpu:
            self.wire.announce(op, encode(reason))
            self.wire.flush()
            self._has_refused = True
        elif settings.check():
            self.wire.exchange(op, shorten(reason))
        else:  # the peers have launched their part, and nothing can take that back
            self._fail(reason)

    # Calls.

    def _run(self, request: Request, work: Work[_Result], operands: Operands) -> _Result:
        choice = self._begin(request, work, operands)
        result = work(choice.backend, choice.call, *operands)
        self.wire.agree()
        count(choice.counted)
        return result

    def _start(
        self, request: Request, work: Work[Pending[_Result]], operands: Operands, is_scheduled: bool
    ) -> Pending[_Result]:
        choice = self._begin(request, work, operands, needs_room=not is_scheduled)
        with torch.no_grad():
            started = work(choice.backend, choice.call, *operands)
        self.wire.flush()
        agreement = self.wire.agreement
        number = self.wire.number

        def finish() -> _Result:
            if agreement is not None:
                agreement.check(number)
            with torch.no_grad():
                return started.wait()

        count(choice.counted)
        return self._open.add(request.call, number, Pending(finish), self._guarded, is_scheduled)

    def _begin(
        self, request: Request, work: Work[object], operands: Operands, needs_room: bool = True
    ) -> _Choice:
        op = request.call.op
        self._settle(op)
        self._on_cpu = request.on_cpu
        if request.description is not None:
            self.wire.announce(op, request.description)
        elif not self._on_cpu and not is_capturing(request.device):
            self._compare_if_in_doubt(request)
        choice = self._chosen.get(request) or self._choose(request, work, operands)
        if needs_room and self._open.entries:
            self._open.make_room(request.call, choice.backend.workspace_bytes)
        if not choice.backend.checks_call_agreement:
            self.wire.agree()
        return choice

    def _compare_if_in_doubt(self, request: Request) -> None:
        """On an accelerator, where comparing every call would make the hosts wait for each other.

        Ranks that differ on `compress` would misread each other's bytes. But then such calls have
        had both settings, or one of the two is new: some rank compares, and sends nothing.
        """
        call = request.call
        codecs = self._codecs.setdefault((call.op, call.dtype, call.width), set())
        if settings.check() or (call.op in COMPRESSIBLE and codecs != {call.compress}):
            self.wire.compare(call.op, str(request))
            codecs.add(call.compress)

    def _choose(self, request: Request, work: Work[object], operands: Operands) -> _Choice:
        call = request.call

        def make_trial() -> Trial:
            self._open.make_room(call, 0)  # a failing candidate would end them
            return Trial(self.wire, call, work, operands, self.backends.restart)

        try:
            backend, call = self.backends.choose(request, make_trial)
        except BackendUnavailableError:
            self.wire.agree()  # only then have the peers raised it too
            raise
        choice = _Choice(backend, call, _counted(backend, call))
        if not is_capturing(request.device):  # afterwards, this size can still be timed
            self._remember(request, choice)
        return choice

    def _alone(self, request: Request, work: Work[_Result], operands: Operands) -> _Result:
        choice = self._chosen.get(request)
        if choice is None:
            backend = registry.ORACLE(self.wire, request.device)
            choice = _Choice(backend, request.call, _counted(backend, request.call))
            self._remember(request, choice)
        count(choice.counted)
        return work(choice.backend, choice.call, *operands)

    def _remember(self, request: Request, choice: _Choice) -> None:
        if len(self._chosen) > 1024:  # lengths that change at every call
            self._chosen.clear()
        self._chosen[request] = choice


def _counted(backend: Backend, call: Call) -> list[tuple[str, str]]:
    return [(str(part.op), backend.name) for part in call.parts if part.op != Op.CONSULT]


_alive: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


def _mark_forked() -> None:
    for communicator in _alive:
        communicator._is_forked = True
        if communicator.wire.sockets is not None:
            communicator.wire.sockets.release_descriptors()


if hasattr(os, "register_at_fork"):  # cheaper than asking for the process's id at every call
    os.register_at_fork(after_in_child=_mark_forked)
