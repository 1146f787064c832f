"""Which backend takes a call, by rule. These are pure functions: they send and change nothing.

All ranks get the same answer, since all that counts is in the Call and in what they have voted on.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.kernels.errors import BackendUnavailableError

Opened = Backend | BackendUnavailableError


class Selection(NamedTuple):
    backend: Backend
    passed_over: dict[str, str]  # the earlier backends that could not take the call, and why


def eligible(
    kinds: Sequence[type[Backend]], call: Call, device: torch.device, forced: str | None
) -> list[type[Backend]]:
    """The forced backend if it has this op, and else the automatic ones that run such a call."""
    for kind in kinds:
        if kind.name == forced and not kind.runs_on(device):
            raise BackendUnavailableError(f"backend {forced} does not run on {device.type}")
        if kind.name == forced and call.op in kind.ops:
            return [kind]
    automatic = [kind for kind in kinds if kind.automatic and kind.runs_on(device)]
    return [k for k in automatic if call.op in k.ops and (k.compresses or not call.compress)]


def by_rule(call: Call, kinds: Sequence[type[Backend]], opened: Iterable[Opened]) -> Selection:
    """The first that can take the call and prefers to. It reads `opened` no further than that."""
    passed_over: dict[str, str] = {}
    for kind, backend in zip(kinds, opened, strict=True):
        if not isinstance(backend, Backend):
            passed_over[kind.name] = str(backend)
        elif kind is not kinds[-1] and not backend.is_preferred(call):
            continue
        elif reason := why_declined(backend, call):
            passed_over[kind.name] = reason
        else:
            return Selection(backend, passed_over)
    name, reason = passed_over.popitem()
    raise BackendUnavailableError(f"backend {name} cannot run {call}: {reason}")


def why_declined(backend: Backend, call: Call) -> str | None:
    if call.compress and not backend.compresses:
        return "it cannot compress; `pipeline` and `plain` can"
    parts = (part for part in call.parts if part.op in backend.ops)
    if call.op is Op.CONSULT:  # it moves nothing, and other packages' backends do not know it
        return None
    reasons = (backend.failed_ops.get(part.op) or backend.why_declined(part) for part in parts)
    return backend.failed_ops.get(call.op) or next(filter(None, reasons), None)
