"""Turning a kernel's report into an error that names the peer, without waiting for the device."""

import logging
import threading
import weakref

from torch import Tensor

from tp_layers.kernels.backends.triton.protocol import Trouble
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import CommunicationError, timed_out

_POLL_SECONDS = 0.2  # well within the second between a kernel's report and its trap


class Watch:
    def __init__(self, wire: Wire, report: Tensor) -> None:
        self._wire = wire
        self._report = report

    def error(self, op: str) -> CommunicationError | None:
        troubles = self._report.tolist()
        if not any(troubles):
            return None
        trouble = min(filter(None, troubles))
        who = " and ".join(self._wire.name(r) for r, its in enumerate(troubles) if its == trouble)
        if trouble == Trouble.LATE:
            return timed_out(op, who, self._wire.timeout())
        if trouble == Trouble.FAILED:
            return CommunicationError(f"{op}: {who} failed, and has its own error")
        return CommunicationError(
            f"{op}: {who} made another call than this rank (TP_LAYERS_CHECK=1 shows both)"
        )

    def log_in_background(self) -> None:
        """The trap raises a nameless CUDA error wherever the host is, so the cause is logged."""
        gone = threading.Event()
        weakref.finalize(self, gone.set)
        arguments = weakref.ref(self), gone
        threading.Thread(target=_poll, args=arguments, name="tp-layers", daemon=True).start()


def _poll(reference: "weakref.ref[Watch]", gone: threading.Event) -> None:
    while not gone.wait(_POLL_SECONDS):
        watch = reference()
        error = watch and watch.error("a kernel is stopping this GPU")
        del watch  # or it would outlive its group
        if error is not None:
            logging.getLogger("tp_layers").error("tp-layers: %s", error)
            return
