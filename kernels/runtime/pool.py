"""One group's backends: opening them when they are first needed, and finding one for a call."""

from collections.abc import Callable

import torch

from tp_layers.kernels import settings
from tp_layers.kernels.backends import registry
from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.self_check import self_check
from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import BackendUnavailableError, warn_once
from tp_layers.kernels.runtime import selection, tuning
from tp_layers.kernels.runtime.request import Request
from tp_layers.kernels.runtime.selection import Opened
from tp_layers.kernels.runtime.trial import Trial


class BackendPool:
    """All ranks call its methods together."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._opened: dict[tuple[type[Backend], torch.device], Opened] = {}
        self._tuned: dict[tuple[str | None, torch.device], tuning.Candidate] = {}

    def open(self, kind: type[Backend], device: torch.device, op: str = "setting up") -> Opened:
        """The backend, or why it cannot serve this group."""
        if (kind, device) in self._opened:
            return self._opened[kind, device]
        if is_capturing(device):
            if kind in (registry.STOCK, registry.ORACLE):
                return kind(self._wire, device)
            return BackendUnavailableError("it must run once before a graph is captured")
        if device.type == "cpu" and self._wire.agreement is None:
            self._wire.open_agreement(op)
        size = settings.workspace_bytes(device.type) / settings.MIB
        options = f"workspace {size:g} MiB, timing {'on' if tuning.is_on(device) else 'off'}"
        self._wire.compare(op, f"backend {kind.name} on {device.type}, {options}")
        opened: Opened
        try:
            if objection := self._wire.first_objection(op, kind.why_unavailable()):
                raise BackendUnavailableError(objection)
            opened = kind(self._wire, device)
            if not kind.trusted:
                opened.failed_ops = self_check(opened)
        except BackendUnavailableError as error:
            opened = type(error)(str(error))  # without the traceback, which holds the group
        self._opened[kind, device] = opened
        return opened

    def choose(self, request: Request, make_trial: Callable[[], Trial]) -> tuple[Backend, Call]:
        """By timing where that is on, and else by rule. Timing also sets the call's chunks."""
        call = request.call
        device = request.device
        forced = request.forced
        kinds = selection.eligible(list(registry.backends().values()), call, device, forced)
        opened = (self.open(kind, device, call.op) for kind in kinds)
        default, passed_over = selection.by_rule(call, kinds, opened)
        for name, reason in passed_over.items():
            warn_once(f"using {default.name} instead of {name}: {reason}", f"{name}: {reason}")
        size = None if forced else tuning.size_class(call, device, request.features)
        if size is not None and (size, device) not in self._tuned and not is_capturing(device):
            candidates = self._candidates(call, device, kinds)
            self._tuned[size, device] = tuning.choose(size, candidates, make_trial())
        winner = self._tuned.get((size, device))
        if winner is None:
            return default, call
        tuned = call._replace(chunks=winner.chunks)
        if not selection.why_declined(winner.backend, tuned):
            return winner.backend, tuned
        return registry.STOCK(self._wire, device), call  # the default may have failed its check

    def restart(self, op: str) -> None:
        """After the ranks have left different things under way."""
        self._wire.restart(op)
        for backend in self._backends():
            backend.restart()

    def abandon(self, reason: str) -> None:
        self._wire.abandon(reason)
        for backend in self._backends():
            backend.abandon(reason)

    def close(self) -> None:
        self._opened.clear()  # frees their memory
        self._tuned.clear()

    def _backends(self) -> list[Backend]:
        return [backend for backend in self._opened.values() if isinstance(backend, Backend)]

    def _candidates(
        self, call: Call, device: torch.device, kinds: list[type[Backend]]
    ) -> list[tuning.Candidate]:
        others = [kind for kind in kinds if kind not in (registry.STOCK, registry.ORACLE)]
        opened = [self.open(kind, device, call.op) for kind in (registry.STOCK, *others)]
        return [
            tuning.Candidate(backend, chunks)
            for backend in opened
            if isinstance(backend, Backend)
            for chunks in backend.chunk_counts(call)
            if not selection.why_declined(backend, call._replace(chunks=chunks))
        ]
