"""Timing variants of one computation on all ranks, so that their ratios can be trusted."""

import contextlib
import ctypes
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from tp_layers.models.peak_memory import peak, restart_peak

Variant = Callable[[], object]

_SAMPLE_SECONDS = 0.02  # shorter calls are repeated, so that the barrier's skew does not count
_FEWEST_ROUNDS = 3
# A shorter call first runs untimed, or it would pay for the cold caches and the spinning threads
# that the variant before it leaves.
_SETTLING_SECONDS = 0.2


class Measurement(NamedTuple):
    samples: list[float]  # seconds a call on the slowest rank, one for each round
    peak_bytes: float | None  # above what was in use before the call

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def over(self, other: "Measurement") -> float:
        """The median of the ratios within a round, which a drifting clock speed cancels out of."""
        return statistics.median(a / b for a, b in zip(self.samples, other.samples, strict=False))


def measure(
    variants: dict[str, Variant],
    seconds: float,
    device: torch.device,
    prepare: Callable[[str], None] = lambda name: None,  # runs untimed before each turn
) -> dict[str, Measurement]:
    """Takes turns in a rotating order. A variant drops out when its share of `seconds` is spent."""
    results, repeats, settles = {}, {}, {}
    for name, variant in variants.items():
        prepare(name)
        once, growth = _warm_up(variant, device)
        if once < 1:  # again, now that workspaces and caches exist
            growth = _warm_up(variant, device)[1]
            once = _sample(variant, 1, device)
        repeats[name] = math.ceil(_SAMPLE_SECONDS / once)
        settles[name] = once < _SETTLING_SECONDS
        results[name] = Measurement([], growth)
    active = list(variants)
    while active:
        for name in active:
            prepare(name)
            if settles[name]:
                variants[name]()
            results[name].samples.append(_sample(variants[name], repeats[name], device))
        active = [
            name
            for name in (*active[1:], active[0])
            if len(samples := results[name].samples) < _FEWEST_ROUNDS
            or sum(samples) * repeats[name] < seconds / len(variants)
        ]
    return results


def computing_seconds(variant: Variant, device: torch.device) -> float:
    """On the busiest rank. gloo works in threads of its own, so this thread's time is the compute.

    On an accelerator it is the whole call's time.
    """
    samples = []
    for _ in range(2 * _FEWEST_ROUNDS - 1):
        start = time.thread_time()
        whole = _sample(variant, 1, device)
        own = time.thread_time() - start
        samples.append(_largest(own, device) if device.type == "cpu" else whole)
    return statistics.median(samples)


def _sample(variant: Variant, repeats: int, device: torch.device) -> float:
    dist.barrier()
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        variant()
    _synchronize(device)
    return _largest((time.perf_counter() - start) / repeats, device)


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def _largest(value: float, device: torch.device) -> float:
    shared = torch.tensor(value, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.item()


def _warm_up(variant: Variant, device: torch.device) -> tuple[float, float | None]:
    """One call's time, and the growth of memory at its peak."""
    if device.type == "cpu":
        with contextlib.suppress(OSError, AttributeError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)  # or reused heap would hide the growth
    before = restart_peak(device.type)
    seconds, most = _sample(variant, 1, device), peak(device.type)
    growth = _largest(math.nan if before is None or most is None else float(most - before), device)
    return seconds, None if math.isnan(growth) else max(0, growth)
