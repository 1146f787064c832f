"""The transfers of one group that have outlived the calls that started them."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.errors import CommunicationError, RankMismatchError

_Result = TypeVar("_Result")

MOST_OPEN = 256


@dataclass(eq=False)
class _Entry:
    op: str
    number: int  # of its call
    nbytes: int  # that count against the workspace
    transfer: Pending[Any]  # held here, so that its buffers outlive a caller that drops it
    may_drop: bool
    handle: "weakref.ref[Pending[Any]] | None" = None  # what the caller has


class OpenTransfers:
    def __init__(self) -> None:
        self.entries: list[_Entry] = []  # oldest first

    def add(
        self,
        call: Call,
        number: int,
        transfer: Pending[_Result],
        guarded: Callable[..., Any],
        is_scheduled: bool,
    ) -> Pending[_Result]:
        """Returns the caller's handle, which waits through guarded(op, step)."""
        nbytes = 0 if is_scheduled else _buffer_bytes(call)
        entry = _Entry(call.op, number, nbytes, transfer, is_scheduled)
        handle = Pending(functools.partial(guarded, call.op, self._finish, entry))
        entry.handle = weakref.ref(handle)
        self.entries.append(entry)
        return handle

    def make_room(self, call: Call, workspace_bytes: int) -> None:
        """Finishes the oldest until the rest fit the workspace together with `call`."""
        excess = _buffer_bytes(call) + sum(e.nbytes for e in self.entries) - workspace_bytes
        for entry in self.entries:
            if excess >= 0:
                excess -= entry.nbytes
                entry.transfer.wait()
                entry.nbytes = 0

    def end_from(self, number: int, error: RankMismatchError) -> None:
        """Those before that call are valid, and finish now. The others raise when waited for."""

        def fail() -> None:
            raise RankMismatchError(*error.args)

        entries, self.entries = self.entries, []
        for entry in entries:
            if entry.number < number:
                entry.transfer.wait()
            else:
                entry.transfer = Pending(fail)

    def end_dropped(self, op: str) -> None:
        """Finishes those that their callers were allowed to drop, and raises for any other."""
        is_crowded = len(self.entries) >= MOST_OPEN
        for entry in list(self.entries):
            if is_crowded or entry.handle is None or entry.handle() is None:
                if not entry.may_drop:
                    raise CommunicationError(f"{op}: an earlier {entry.op} was never waited for")
                self._finish(entry)

    def clear(self) -> None:
        self.entries.clear()

    def _finish(self, entry: _Entry) -> Any:
        result = entry.transfer.wait()
        if entry in self.entries:
            self.entries.remove(entry)
        return result


def _buffer_bytes(call: Call) -> int:
    """At most the matrix as it leaves, and as it arrives."""
    return 2 * sum(call.splits) * call.row_bytes
