"""Which backends have served this process."""

import threading
from collections import Counter, defaultdict

_calls: defaultdict[tuple[str, str], int] = defaultdict(int)
_lock = threading.RLock()  # re-entrant, since a signal handler may read the counts


def count(keys: list[tuple[str, str]]) -> None:
    """One call for each (op, backend)."""
    with _lock:
        for key in keys:
            _calls[key] += 1


def stats() -> dict[tuple[str, str], int]:
    """{(op, backend): calls so far in this process}, for every op that communicates."""
    with _lock:
        return dict(_calls)


def busiest_backend(since: dict[tuple[str, str], int] | None = None) -> str | None:
    """The backend that has taken most calls, perhaps since an earlier `stats()`."""
    calls: Counter[str] = Counter()
    for (_, backend), number in (Counter(stats()) - Counter(since)).items():
        calls[backend] += number
    return calls.most_common(1)[0][0] if calls else None
