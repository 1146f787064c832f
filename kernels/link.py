"""One process group's backends: which of them takes a call, and what a failure leaves behind."""

import os
import threading
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist

from tp_layers.kernels import settings
from tp_layers.kernels.backends.base import Backend, Call, Transport
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.registry import backend_named, backends
from tp_layers.kernels.backends.trial import FUSED_OPS, put_on_trial
from tp_layers.kernels.errors import (
    BackendUnavailableError,
    CommunicationError,
    RankMismatchError,
    mismatch,
    warn_once,
)
from tp_layers.kernels.wire import Wire, shorten

_Opened = Backend | BackendUnavailableError

_calls: Counter[tuple[str, str]] = Counter()
_calls_lock = threading.Lock()


def stats() -> dict[tuple[str, str], int]:
    """{(op, backend): calls so far in this process}, for every op that communicates."""
    with _calls_lock:
        return dict(_calls)


def busiest_backend(since: dict[tuple[str, str], int] | None = None) -> str | None:
    """The backend that has taken most calls, perhaps since an earlier `stats()`."""
    calls: Counter[str] = Counter()
    for (_, backend), count in (Counter(stats()) - Counter(since)).items():
        calls[backend] += count
    return calls.most_common(1)[0][0] if calls else None


class Link:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.wire = Wire(group)
        self._process = os.getpid()
        self._lock = threading.Lock()  # a group serves one call at a time
        self._opened: dict[tuple[type[Backend], torch.device], _Opened] = {}
        self._chosen: dict[tuple[Call, torch.device, str | None], Backend] = {}
        self._device: torch.device | None = None  # of the latest call
        self._failure: str | None = None

    def run(
        self, call: Call, device: torch.device, forced: str | None, work: Callable[[Backend], None]
    ) -> None:
        """Chooses the backend for `call`, as every other rank does, and gives it to `work`."""
        backend: Backend
        if self.wire.size == 1:
            backend = ReferenceBackend(self.wire, device)
            work(backend)
        else:
            if self._process != os.getpid():
                raise CommunicationError("a forked child cannot use its parent's process group")
            with self._lock:
                backend = self._run_together(call, device, forced, work)
        with _calls_lock:
            _calls[call.op, backend.name] += 1

    def refuse(self, error: Exception, forced: str | None) -> None:
        """Takes the place of a call with a bad argument, so that the peers need not wait for it."""
        if self.wire.size == 1 or self._process != os.getpid():
            return
        reason = f"refused its arguments: {error}"
        placeholder = Call("refusal", torch.float32, (0,) * self.wire.size, 0)
        with self._lock:
            if self._failure is not None:
                return
            try:
                if settings.check():
                    self.wire.exchange("a refused call", shorten(reason))
                else:
                    device = self._device or self.wire.control_device
                    self._choose(placeholder, device, forced).refuse(reason)
            except (BackendUnavailableError, RankMismatchError, ValueError):
                pass  # the caller's error says more
            except BaseException as failure:
                self._fail(failure)
                if not isinstance(failure, Exception):
                    raise

    def open(self, kind: type[Backend], device: torch.device) -> _Opened:
        """The backend, or why it cannot serve this group. All ranks get the same answer."""
        if (opened := self._opened.get((kind, device))) is not None:
            return opened
        workspace = settings.workspace_bytes(device.type) / settings.MIB
        self._compare(f"backend {kind.name} on {device.type} with a {workspace:g} MiB workspace")
        try:
            if objection := self.wire.first_objection(kind.name, kind.why_unavailable()):
                raise BackendUnavailableError(objection)
            opened = kind(self.wire, device)
            if not kind.trusted:
                put_on_trial(opened)
        except BackendUnavailableError as error:
            opened = type(error)(str(error))  # without the traceback, which holds the group
        self._opened[kind, device] = opened
        return opened

    def close(self) -> None:
        self._opened.clear()
        self._chosen.clear()
        self._failure = "the process group has been destroyed"
        self.wire.close()

    def _run_together(
        self, call: Call, device: torch.device, forced: str | None, work: Callable[[Backend], None]
    ) -> Backend:
        if self._failure is not None:
            raise CommunicationError(f"{call.op}: this group failed earlier: {self._failure}")
        self._device = device
        try:
            if settings.check():
                self._compare(f"{call} on {device.type}, backend {forced or 'auto'}", call.op)
            if (backend := self._chosen.get(key := (call, device, forced))) is None:
                if len(self._chosen) > 1024:  # lengths that change at every call
                    self._chosen.clear()
                backend = self._chosen[key] = self._choose(call, device, forced)
            work(backend)
        except (BackendUnavailableError, RankMismatchError):
            raise  # on all ranks at the same point, so they are still in step
        except BaseException as failure:
            self._fail(failure)
            raise
        return backend

    def _choose(self, call: Call, device: torch.device, forced: str | None) -> Backend:
        kinds = list(backends().values())
        if forced is not None:
            kind = backend_named(forced)
            if not kind.runs_on(device):
                raise BackendUnavailableError(f"backend {forced} does not run on {device.type}")
            if _implements(kind, call):
                kinds = [kind]
        passed_over: list[tuple[str, str]] = []
        for kind in kinds:
            if not _implements(kind, call) or not kind.runs_on(device):
                continue
            try:
                backend = self.open(kind, device)
            except RankMismatchError:
                raise
            except CommunicationError as error:
                raise CommunicationError(f"{call.op}: {error}") from None
            reason = backend.why_declined(call) if isinstance(backend, Backend) else str(backend)
            if reason is None:
                assert isinstance(backend, Backend)
                for name, why in passed_over:
                    warn_once(f"using {kind.name} instead of {name}: {why}")
                return backend
            passed_over.append((kind.name, reason))
        raise BackendUnavailableError(f"backend {forced} cannot run {call}: {passed_over[0][1]}")

    def _compare(self, description: str, op: str = "choosing a backend") -> None:
        own = shorten(description)
        for rank, other in enumerate(self.wire.exchange(op, own)):
            if other != own:
                raise mismatch({self.wire.rank: own, rank: str(other)})

    def _fail(self, error: BaseException) -> None:
        self._failure = f"{type(error).__name__}: {error}"
        for backend in self._opened.values():
            if isinstance(backend, Backend):
                backend.abandon(self._failure)


def _implements(kind: type[Backend], call: Call) -> bool:
    return call.op in FUSED_OPS or issubclass(kind, Transport)
