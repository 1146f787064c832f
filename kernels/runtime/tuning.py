"""Choosing a backend and a chunk count by timing them, once for each class of sizes.

No rule knows a machine's links, its GEMM rates and its hardware queues. So the first call of a
class checks every candidate against the reference at the call's own shape, and times those that
pass. All ranks take the one whose slowest rank was fastest.
The choice is stored, and a later run on the same hardware repeats it.
"""

import functools
import logging
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tp_layers.kernels import settings
from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.comm.call import LINEAR_OPS, Call, Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import warn_once
from tp_layers.kernels.runtime import tuning_cache
from tp_layers.kernels.runtime.trial import Trial

_logger = logging.getLogger("tp_layers")

_ROUNDS = 3
_REPEATS = 3  # back to back, so that the host runs ahead of the device as it does in training
_MARGIN = 0.98  # a gain below this may be noise, and stock's schedule is the safe choice


class Candidate(NamedTuple):
    backend: Backend
    chunks: int | None

    def __str__(self) -> str:
        return self.backend.name + (f" in {self.chunks}" if self.chunks else "")


def size_class(call: Call, device: torch.device, features: int) -> str | None:
    """The name of the calls that share one choice, or None if this one goes by rule.

    It may hold only what all ranks agree on, or some would start timing without the others. So it
    has `features`, the whole size of the weight's sharded dimension, and not this rank's part.
    """
    if call.op not in LINEAR_OPS or call.op == Op.MATMUL_ALL_REDUCE_W8A16:
        return None
    if call.is_small or call.chunks is not None or not is_on(device):
        return None
    rows = f"{'equal' if call.is_even else 'unequal'} shards of up to "
    rows += f"{1 << (max(call.splits) - 1).bit_length()} rows"
    dtype = f"{call.dtype} as {call.compress}" if call.compress else call.dtype
    return f"{call.op}({dtype}, {rows}, width={call.width}, features={features or 'unknown'})"


def is_on(device: torch.device) -> bool:
    if (asked := settings.tune()) is not None:
        return asked
    # The backends round differently, and two fresh runs may time differently.
    return device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()


def choose(name: str, candidates: list[Candidate], trial: Trial) -> Candidate:
    """All ranks call this together, and get the same answer. Rank 0 alone uses the cache.

    Stock's schedule is the first candidate.
    """
    wire = trial.wire
    by_name = {str(c): c for c in candidates if _is_right(name, c, trial)}
    if not by_name:
        return Candidate(ReferenceBackend(wire, trial.device), None)
    runs = {key: functools.partial(trial.run, *candidate) for key, candidate in by_name.items()}
    return by_name[fastest(name, runs, trial.device, lambda ask: ask(wire), trial.prepare_timing)]


def fastest(
    name: str,
    runs: Mapping[str, Callable[[], object]],
    device: torch.device,
    on_wire: Callable[[Callable[[Wire], Any]], Any],  # returns its argument's result
    prepare: Callable[[], None] = lambda: None,  # only if there is no stored choice
    margin: float = _MARGIN,
) -> str:
    """The name of the stored or the fastest run. The first is the safe one, and wins a near tie."""

    def from_first_rank(find: Callable[[], str | None]) -> Any:
        return on_wire(lambda wire: wire.exchange(name, find() if wire.rank == 0 else None)[0])

    key = on_wire(lambda wire: tuning_cache.key(wire, device, name, list(runs)))
    winner = from_first_rank(lambda: tuning_cache.load(key))
    how = "as stored"
    if winner is None:
        prepare()
        medians = _time_all(list(runs.values()), device)
        by_rank = on_wire(lambda wire: wire.exchange(name, medians))
        seconds = dict(zip(runs, map(max, zip(*by_rank, strict=True)), strict=True))
        best = min(seconds, key=seconds.__getitem__)
        safest = next(iter(seconds))
        if seconds[best] >= margin * seconds[safest]:
            best = safest
        winner = from_first_rank(lambda: tuning_cache.store(key, best))
        how = ", ".join(f"{candidate}: {1e3 * t:.3f} ms" for candidate, t in seconds.items())
    if on_wire(lambda wire: wire.rank) == 0:
        _logger.info("tp-layers: %s runs on %s (%s)", name, winner, how)
    return winner


def _is_right(name: str, candidate: Candidate, trial: Trial) -> bool:
    reason = trial.why_wrong(*candidate)
    if reason is not None:
        warn_once(f"not using {candidate} for {name}: {reason}")
    return reason is None


def _time_all(runs: list[Callable[[], object]], device: torch.device) -> list[float]:
    """Each one's median on this rank. They take turns, so drift hits all alike."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(_ROUNDS):
        for run, times in zip(runs, samples, strict=True):
            run()  # warms it up, and brings the ranks together
            start = clock(device)
            for _ in range(_REPEATS):
                run()
            times.append((clock(device) - start) / _REPEATS)
    return [round(statistics.median(times), 9) for times in samples]


def clock(device: torch.device) -> float:
    """The time when the device has finished all that was launched."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
