"""One process group's calls: which backend takes each, and keeping the ranks in step.

After any failure, either all ranks have dropped the same call and the group goes on, or the
group is marked as failed and refuses at once. One rank's call never pairs with another's next.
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
from tp_layers.kernels.backends.self_check import self_check
from tp_layers.kernels.comm.call import COMPRESSIBLE, Call, Op
from tp_layers.kernels.comm.capture import is_capturing
from tp_layers.kernels.comm.wire import Transfer, Wire, shorten
from tp_layers.kernels.errors import (
    BackendUnavailableError,
    CommunicationError,
    ConnectionLostError,
    RankMismatchError,
    warn_once,
)
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.stats import count

_Result = TypeVar("_Result")
Work = Callable[[Any, Call], _Result]  # runs a call on the backend that it is given
Opened = Backend | BackendUnavailableError

# Raised on all ranks at the same point, so the group stays usable.
_IN_STEP = (BackendUnavailableError, RankMismatchError)


class _Choice(NamedTuple):
    backend: Backend
    call: Call
    counted: list[tuple[str, str]]  # its keys in `stats()`

    @classmethod
    def of(cls, backend: Backend, call: Call) -> "_Choice":
        return cls(backend, call, [(str(part.op), backend.name) for part in call.parts])


class Communicator:
    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.wire = Wire(process_group)
        self._is_forked = False
        _alive.add(self)
        # A group serves one call at a time. Other threads wait for the lock. The thread that holds
        # it passes, as a signal handler would, and finds the group busy.
        self._lock = threading.RLock()
        self._busy = False
        self._failure: str | None = None
        self._refusal: tuple[Transfer, str] | None = None  # until the peers have refused too
        self._opened: dict[tuple[type[Backend], torch.device], Opened] = {}
        self._first_choices: dict[torch.device, Backend] = {}  # those that have been opened
        self._chosen: dict[tuple[object, ...], _Choice] = {}
        self._codec_compared = False
        self._timed: dict[tuple[str | None, torch.device], tuning.Candidate] = {}

    def run(
        self,
        call: Call,
        device: torch.device,
        forced: str | None,
        work: Work[_Result],
        features: int = 0,
        rehearsal: Callable[[], Work[object]] | None = None,
        compress: str | None = None,  # the setting, even if this call is too narrow for it
    ) -> _Result:
        """Chooses the backend for `call`, and returns work(backend, call).

        A timing may repeat `work`. If that would do harm, `rehearsal` makes a harmless twin.
        """
        key = call, device, forced, features
        if self.wire.size == 1:
            if (choice := self._chosen.get(key)) is None:
                choice = self._remember(key, _Choice.of(registry.ORACLE(self.wire, device), call))
            count(choice.counted)
            return work(choice.backend, call)
        if self._is_forked:
            raise CommunicationError("a forked child cannot use its parent's process group")
        with self._lock:
            self._check_usable(call.op)
            try:
                self._busy, self.wire.device = True, device
                if settings.check() and not is_capturing(device):
                    described = f"{call} on {device.type}, backend {forced or 'auto'}"
                    self.wire.compare(call.op, described)
                if (choice := self._chosen.get(key)) is not None:
                    self._tell_first_choice(type(choice.backend), call, device, forced)
                else:
                    choice = self._choose(
                        call, device, forced, features, rehearsal or (lambda: work), compress
                    )
                    if not is_capturing(device):  # afterwards, this size can still be timed
                        self._remember(key, choice)
                result = work(choice.backend, choice.call)
            except _IN_STEP:
                raise
            except BaseException as failure:
                self._fail(f"{type(failure).__name__}: {failure}")
                if isinstance(failure, ConnectionLostError) and device.type == "cpu":
                    self.wire.roll_call(seconds=0.5)  # wakes peers that wait for this rank
                raise
            finally:
                self._busy = False
        count(choice.counted)
        return result

    def refuse(self, error: Exception, forced: str | None) -> None:
        """Takes the place of a call with a bad argument, so that the peers need not wait for it."""
        if self.wire.size == 1 or self._is_forked:
            return
        reason = f"refused its arguments: {error}"
        with self._lock:
            if self._busy:  # the peers are in the interrupted call, and expect no other
                return
            try:
                self._check_usable("a refused call")
                self._busy = True
                self._announce_refusal(reason, forced)
            except _IN_STEP:
                pass
            except BaseException as failure:
                self._fail(reason)
                if not isinstance(failure, Exception):  # else the caller's error says more
                    raise
            finally:
                self._busy = False

    def open(self, kind: type[Backend], device: torch.device, op: str = "setting up") -> Opened:
        """The backend, or why it cannot serve this group. All ranks call this together."""
        if (opened := self._opened.get((kind, device))) is not None:
            return opened
        if is_capturing(device):
            unready = BackendUnavailableError("it must run once before a graph is captured")
            return kind(self.wire, device) if kind in (registry.STOCK, registry.ORACLE) else unready
        size = settings.workspace_bytes(device.type) / settings.MIB
        options = f"workspace {size:g} MiB, {_timing(device)}"
        self.wire.compare(op, f"backend {kind.name} on {device.type}, {options}")
        try:
            if objection := self.wire.first_objection(op, kind.why_unavailable()):
                raise BackendUnavailableError(objection)
            opened = kind(self.wire, device)
            if not kind.trusted:
                opened.failed_ops = self_check(opened)
            if kind is registry.candidates(device)[0]:
                self._first_choices[device] = opened
        except BackendUnavailableError as error:
            opened = type(error)(str(error))  # without the traceback, which holds the group
        self._opened[kind, device] = opened
        return opened

    def close(self) -> None:
        self._failure = "the process group has been destroyed"
        for backends in (self._opened, self._first_choices, self._chosen, self._timed):
            backends.clear()  # frees their memory
        self.wire.close()

    # Choosing. Every rank reaches the same answer, since all that counts is in the Call.

    def _remember(self, key: tuple[object, ...], choice: _Choice) -> _Choice:
        if len(self._chosen) > 1024:  # lengths that change at every call
            self._chosen.clear()
        self._chosen[key] = choice
        return choice

    def _choose(
        self,
        call: Call,
        device: torch.device,
        forced: str | None,
        features: int,
        rehearsal: Callable[[], Work[object]],
        compress: str | None,
    ) -> _Choice:
        """By timing where that is on, and else by rule."""
        name = None if forced else tuning.size_class(call, device, features)
        if name is not None and (name, device) not in self._timed and not is_capturing(device):
            self._tell_first_choice(registry.STOCK, call, device, forced)
            self._compare_codec(call, device, compress)
            candidates, work = self._candidates(call, device), rehearsal()
            self._timed[name, device] = tuning.choose(
                self.wire,
                name,
                candidates,
                lambda c: work(c.backend, call._replace(chunks=c.chunks)),
            )
        if (winner := self._timed.get((name, device))) is not None:
            timed_call = call._replace(chunks=winner.chunks)
            if not _why_declined(winner.backend, timed_call):
                self._tell_first_choice(type(winner.backend), call, device, forced)
                return _Choice.of(winner.backend, timed_call)
        # Opening the next backend needs the peers, so they must be let out of the first choice now.
        kinds = registry.eligible(call, device, forced)
        first = self._first_choices.get(device)
        passes = first is not None and (not first.suits(call) or _why_declined(first, call))
        likely = kinds[1] if passes and kinds[0] is type(first) and kinds[1:] else kinds[0]
        self._tell_first_choice(likely, call, device, forced)
        backend = self._first_able(call, device, forced)
        if type(backend).compare is Backend.compare:  # else it compares every call itself
            self._compare_codec(call, device, compress)
        return _Choice.of(backend, call)

    def _candidates(self, call: Call, device: torch.device) -> list[tuning.Candidate]:
        self._first_able(call, device, None)  # for its warnings
        kinds = registry.eligible(call, device, None)
        others = [kind for kind in kinds if kind not in (registry.STOCK, registry.ORACLE)]
        opened = [self.open(kind, device, call.op) for kind in (registry.STOCK, *others)]
        return [
            tuning.Candidate(backend, chunks)
            for backend in opened
            if isinstance(backend, Backend)
            for chunks in backend.chunk_counts(call)
            if not _why_declined(backend, call._replace(chunks=chunks))
        ]

    def _first_able(self, call: Call, device: torch.device, forced: str | None) -> Backend:
        kinds = registry.eligible(call, device, forced)
        kinds = [kind for kind in kinds if kind.by_rule or kind.name == forced]
        passed_over: dict[str, str] = {}
        for kind in kinds:
            backend = self.open(kind, device, call.op)
            if not isinstance(backend, Backend):
                passed_over[kind.name] = str(backend)
            elif kind is not kinds[-1] and not backend.suits(call):
                continue
            elif reason := _why_declined(backend, call):
                passed_over[kind.name] = reason
            else:
                for name, reason in passed_over.items():
                    warn_once(f"using {kind.name} instead of {name}: {reason}", f"{name}: {reason}")
                return backend
        raise BackendUnavailableError(
            f"backend {forced} cannot run {call}: {passed_over.popitem()[1]}"
        )

    # Staying in step.

    def _tell_first_choice(
        self, chosen: type[Backend], call: Call, device: torch.device, forced: str | None
    ) -> None:
        """A peer that has made another call may be waiting for this rank in the first choice."""
        first = self._first_choices.get(device)
        if first is not None and chosen is not type(first) and chosen.watched:
            first.compare(call.op, f"{call} on backend {forced or 'auto'}, not {first.name}")

    def _compare_codec(self, call: Call, device: torch.device, compress: str | None) -> None:
        """Once, since a flag that only some ranks got would have them misread each other."""
        if call.op in COMPRESSIBLE and not self._codec_compared and not is_capturing(device):
            self.wire.compare(call.op, f"{call.op} with compress={compress}, {_timing(device)}")
            self._codec_compared = True

    def _announce_refusal(self, reason: str, forced: str | None) -> None:
        if settings.check():
            self.wire.exchange("a refused call", shorten(reason))
            return
        device = self.wire.device or self.wire.control_device
        if device.type == "cpu" and not self._opened:  # the peers are setting up now
            self._first_able(Call(Op.ALL_REDUCE, torch.float32, (0,), 0), device, forced)
        if (first := self._first_choices.get(device)) is not None and first.refuse(reason):
            return
        if self.wire.control_device.type == "cpu":
            self._refusal = self.wire.roll_call(seconds=5), reason
        else:  # on NCCL and HCCL, any message would be taken for the peers' data
            self._fail(reason)

    def _check_usable(self, op: str) -> None:
        if self._busy:
            raise RuntimeError(
                f"{op}: this thread is in the middle of another call on the same group. "
                "A signal handler should set a flag, and leave the work to the training loop"
            )
        if self._refusal is not None:
            (roll_call, reason), self._refusal = self._refusal, None
            self._failure = f"this rank {reason}, and its peers did not"
            with contextlib.suppress(CommunicationError):
                roll_call.wait()
                self._failure = None
        if self._failure is not None:
            raise CommunicationError(f"{op}: this group failed earlier: {self._failure}")

    def _fail(self, reason: str) -> None:
        self._failure = self._failure or reason
        for backend in self._opened.values():
            if isinstance(backend, Backend):
                backend.abandon(self._failure)


_alive: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


def _mark_forked() -> None:
    for communicator in _alive:
        communicator._is_forked = True


if hasattr(os, "register_at_fork"):  # cheaper than asking for the process's id at every call
    os.register_at_fork(after_in_child=_mark_forked)


def _timing(device: torch.device) -> str:
    return f"timing {'on' if tuning.is_on(device) else 'off'}"


def _why_declined(backend: Backend, call: Call) -> str | None:
    if call.compress and not backend.compresses:
        return "it cannot compress; `pipeline` and `plain` can"
    parts = (part for part in call.parts if part.op in backend.ops)
    reasons = (backend.failed_ops.get(part.op) or backend.why_declined(part) for part in parts)
    return backend.failed_ops.get(call.op) or next(filter(None, reasons), None)
