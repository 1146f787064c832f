"""`--coc-compare N`: stock and fused steps in turn at the start of a job, and what each cost.

The steps are the job's own, and all of them train. One ends when the optimizer has stepped, which
is something that every training loop does. Rank 0 reports its own figures, so nothing is sent.
"""

import atexit
import statistics
import time
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tp_layers.kernels.log import say_once
from tp_layers.kernels.stats import stats
from tp_layers.models.device import best_device_type
from tp_layers.models.megatron.patch.api import fuse_classes, on_unpatch, restore_classes
from tp_layers.models.peak_memory import peak, restart_peak

WARM_UP = 2  # steps that are not measured: one fused, and one stock

_running: list["_Comparison"] = []


class _Step(NamedTuple):
    seconds: float
    peak_bytes: int | None


def start(steps: int, options: dict[str, Any]) -> None:
    """`steps` of each kind are measured. `options` are those that `patch_megatron` was given."""
    cancel()
    _running.append(_Comparison(steps, options))
    atexit.register(_say_if_cut_short)
    on_unpatch.callback(cancel)  # or the next step would patch again


def cancel() -> None:
    atexit.unregister(_say_if_cut_short)
    while _running:
        _running.pop().hook.remove()


def has_seen_no_step() -> bool:
    return any(not comparison.steps for comparison in _running)


def _say_if_cut_short() -> None:
    for comparison in _running:
        if done := len(comparison.steps):
            say_once(f"--coc-compare needs {comparison.total} steps, and the job made {done}")


class _Comparison:
    def __init__(self, steps: int, options: dict[str, Any]) -> None:
        self.total, self.options = WARM_UP + 2 * steps, options
        self.steps: list[_Step] = []  # fused, stock, fused, ...
        self.optimizer: Any = None
        self.began, self.calls_before = time.perf_counter(), stats()
        self.hook = register_optimizer_step_post_hook(self._end_step)

    def _end_step(self, optimizer: Any, *_: Any) -> None:
        self.optimizer = self.optimizer or optimizer
        # A step may update several optimizers, as for experts. The first one counts.
        if optimizer is not self.optimizer or len(self.steps) == self.total:
            return
        device = best_device_type()
        torch.get_device_module(device).synchronize()
        self.steps.append(_Step(time.perf_counter() - self.began, _take_peak_memory(device)))
        if len(self.steps) % 2:
            restore_classes()
        else:
            fuse_classes(**self.options)
        if len(self.steps) == self.total:
            # The hook stays, and does nothing: torch is iterating over the hooks just now.
            atexit.unregister(_say_if_cut_short)
            say_once(self._summary("resident" if device == "cpu" else "allocated"))
        self.began = time.perf_counter()

    def _summary(self, memory: str) -> str:
        kinds = {"stock": self.steps[WARM_UP + 1 :: 2], "fused": self.steps[WARM_UP::2]}
        calls = Counter[str]()
        for (_, backend), count in (Counter(stats()) - Counter(self.calls_before)).items():
            calls[backend] += count
        backends = ", ".join(f"{name} ({count} calls)" for name, count in calls.most_common())
        lines = [f"--coc-compare, the median of {len(kinds['fused'])} steps each on rank 0"]
        medians = {}
        for kind, steps in kinds.items():
            times = sorted(1000 * step.seconds for step in steps)
            peaks = [step.peak_bytes for step in steps if step.peak_bytes is not None]
            most = f"{max(peaks) / 2**20:,.1f} MiB" if peaks else "unknown"
            medians[kind] = statistics.median(times)
            lines.append(
                f"  {kind}: {medians[kind]:,.1f} ms a step ({times[0]:,.1f} to {times[-1]:,.1f}), "
                f"peak {memory} memory {most}"
            )
        lines.append(f"  backends: {backends or 'none, so nothing was fused'}")
        ratio = medians["stock"] / medians["fused"]
        return "\n".join([*lines, f"  fused runs at {ratio:.2f}× stock's speed; going on fused"])


def _take_peak_memory(device_type: str) -> int | None:
    """The most bytes in use since the last call."""
    most = peak(device_type)
    return None if restart_peak(device_type) is None else most
