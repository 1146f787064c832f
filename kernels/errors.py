"""What can go wrong between ranks."""

import warnings


class CommunicationError(RuntimeError):
    """A peer died, failed or never arrived. The group refuses every later call."""


class ConnectionLostError(CommunicationError):
    """A peer has gone without a word."""


class PeerFailedError(CommunicationError):
    """A peer raised an exception in the middle of a call, and has said so."""


class RankMismatchError(CommunicationError):
    """The ranks did not make the same call. All of them drop it, and the group goes on working."""


class BackendUnavailableError(RuntimeError):
    """A backend cannot serve this group or this call. Raised on all ranks together."""


class SelfCheckError(BackendUnavailableError):
    """A backend raised or gave wrong numbers at its first use."""


class FallbackWarning(UserWarning):
    """Work went to a slower path than the one that usually takes it."""


def mismatch(calls: dict[int, str]) -> RankMismatchError:
    sides = "".join(f"\n  rank {rank}: {call}" for rank, call in sorted(calls.items()))
    return RankMismatchError(f"the ranks disagree about this call:{sides}")


def lost(op: str, who: str, cause: object) -> ConnectionLostError:
    return ConnectionLostError(f"{op}: lost the connection to {who} ({cause})")


def timed_out(op: str, who: str, seconds: float) -> CommunicationError:
    return CommunicationError(
        f"{op}: timed out after {seconds:g} s waiting for {who} (TP_LAYERS_TIMEOUT sets the limit)"
    )


_warned: set[str] = set()


def warn_once(message: str, cause: str | None = None) -> None:
    """Once for each `cause`, which by default is the message."""
    if (cause or message) not in _warned:
        _warned.add(cause or message)
        warnings.warn(f"tp-layers: {message}", FallbackWarning, stacklevel=2)
