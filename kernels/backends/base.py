"""The interface that every backend implements."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import torch

from tp_layers.kernels import settings
from tp_layers.kernels.backends.schedules import Schedules
from tp_layers.kernels.comm.call import LINEAR_OPS, Call
from tp_layers.kernels.comm.wire import Wire


class Backend(Schedules):
    """The fused matmuls for one process group on one device. `Schedules` has those to write.

    All ranks construct it together, and call its methods together.
    """

    name: ClassVar[str]
    device_types: ClassVar[tuple[str, ...] | None] = None  # None: any
    ops: ClassVar[Collection[str]] = LINEAR_OPS  # the rest go elsewhere, even if this one is forced
    automatic: ClassVar[bool] = True  # False: it serves only when it is forced
    trusted: ClassVar[bool] = False  # False: it must pass the self-check before it serves a group
    compresses: ClassVar[bool] = False  # False: it takes no call with `compress`
    # True: it calls `wire.agree` before it relies on its peers. Else that is done before its calls.
    checks_call_agreement: ClassVar[bool] = False
    needs_call_agreement: ClassVar[bool] = True  # False: if it is forced, CPU ranks skip that

    def __init__(self, wire: Wire, device: torch.device) -> None:
        """May raise BackendUnavailableError, provided that it does so on all ranks."""
        self.wire = wire
        self.device = device
        self.failed_ops: dict[str, str] = {}  # those that failed the self-check, and how
        self.workspace_bytes = settings.workspace_bytes(device.type)

    # Which calls it takes. All ranks must give the same answers, except to `why_unavailable`.

    @classmethod
    def runs_on(cls, device: torch.device) -> bool:
        return cls.device_types is None or device.type in cls.device_types

    @classmethod
    def why_unavailable(cls) -> str | None:
        """What this process lacks. One rank's reason rules the backend out for all."""
        return None

    def why_declined(self, call: Call) -> str | None:
        """Why it cannot take this call. For a backward pass, it is asked about each part."""
        return None

    def is_preferred(self, call: Call) -> bool:
        """False if a later backend is usually faster. That one then takes the call, silently."""
        return True

    def chunk_counts(self, call: Call) -> Sequence[int | None]:
        """The values of `call.chunks` that are worth timing. None is the backend's own choice."""
        return (None,)

    # After a failure.

    def restart(self) -> None:
        """The ranks have dropped their open transfers, and the wire has started afresh."""

    def abandon(self, reason: str) -> None:
        """This rank failed in the middle of a call, and will make no more."""
