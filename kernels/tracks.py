"""A timeline of GEMMs, transfers and waits, for Perfetto.

torch's profiler shows an accelerator's kernels and collectives. It cannot see our GEMM on a CPU, or
bytes that travel on our sockets, so those are added to its trace as tracks of their own.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# While a timeline is recorded: (track, name, start, end), in nanoseconds since the epoch.
spans: list[tuple[str, str, int, int]] | None = None


def note(track: str, name: str, start: int) -> None:
    """Something that began at `start`, from `time.time_ns`, ends now."""
    if spans is not None:
        spans.append((track, name, start, time.time_ns()))


@contextlib.contextmanager
def timeline(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Writes what runs in the block to `folder`/rank-N.json, which ui.perfetto.dev opens."""
    global spans
    path = Path(folder, f"rank-{dist.get_rank() if dist.is_initialized() else 0}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    noted: list[tuple[str, str, int, int]] = []
    with torch.profiler.profile() as profiler:
        try:
            spans = noted
            yield
        finally:
            spans = None
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_text())
    trace["traceEvents"] += _events(noted, trace.get("baseTimeNanoseconds", 0))
    path.write_text(json.dumps(trace))


def _events(noted: list[tuple[str, str, int, int]], origin: int) -> Iterator[dict[str, Any]]:
    """On one track, a message that was posted early is shown from the end of the one before it."""
    ends: dict[str, int] = {}
    for track, name, start, end in noted:
        start = min(end, max(start, ends.get(track, 0)))
        ends[track] = end
        times = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
        yield {"ph": "X", "pid": "tp-layers", "tid": track, "name": name, **times}
