"""The one way to start a transfer now and wait for it later."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from tp_layers.kernels.errors import CommunicationError

_Result = TypeVar("_Result", covariant=True)
_Next = TypeVar("_Next")


class Pending(Generic[_Result]):
    """A transfer that has started. Until `wait` returns, its inputs and outputs belong to it.

    On an accelerator, waiting orders the current stream after the transfer, and the host goes on.
    """

    __slots__ = ("__weakref__", "_finish", "_result")

    def __init__(self, finish: Callable[[], _Result]) -> None:
        self._finish: Callable[[], _Result] | None = finish

    @staticmethod
    def done(result: _Next) -> "Pending[_Next]":
        pending = Pending(lambda: result)
        pending.wait()
        return pending

    def wait(self) -> _Result:
        """May be repeated. The first time lets go of the transfer's buffers."""
        finish = self._finish
        if finish is not None:
            self._finish = _unfinished
            self._result = finish()
            self._finish = None
        return self._result

    def then(self, step: Callable[[_Result], _Next]) -> "Pending[_Next]":
        """`step` takes the result, as part of the wait."""
        return Pending(lambda: step(self.wait()))


def _unfinished() -> Any:
    raise CommunicationError("an earlier wait for this transfer failed")


DONE: Pending[None] = Pending.done(None)


def all_of(transfers: Sequence[Pending[object]]) -> Pending[None]:
    def finish() -> None:
        for transfer in transfers:
            transfer.wait()

    return Pending(finish)
