"""An exchange and a whole step over a link of a set rate. Run it by scripts/two_hosts.sh.

In the exchange, the ranks gather 1 MiB from each other, and the last of them comes 2 ms late.

ours        the backend `pipeline`
torch       torch's all-gather
limit       plain sockets

For the step, the rate is either fixed or that at which an exact step's bytes take `busy` times
its computation.

ours, torch   patched and stock Megatron; or `parallelize` and transformers' `tp_plan`
dtensor       for transformers' Llama, torch's `parallelize_module`
per-op        ours without the schedule across layers
wgrad         per-op, with deferred weight gradients
regather      wgrad, with early re-gathers
stretch       regather, with the pipelined stretch. Ours is whichever of these four it has chosen
exact         with --coc-compress, ours without it
limit         the step over shared memory, while plain sockets carry ours' bytes over the link
unlimited     ours with no limit on the rate
gemm          ours with the communication removed: the computation
"""

import contextlib
import operator
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from tp_layers.kernels import ops
from tp_layers.kernels.backends.shm.backend import SharedMemoryBackend
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.runtime.group import group_of
from tp_layers.kernels.tracks import timeline
from tp_layers.recipes.bench.link import Link, Ring
from tp_layers.recipes.bench.report import DISPATCHERS, with_faster_stock
from tp_layers.recipes.bench.switches import on_backend, with_each_schedule
from tp_layers.recipes.bench.timing import Measurement, Variant, computing_seconds, measure
from tp_layers.recipes.commands import Bench
from tp_layers.recipes.errors import UserError
from tp_layers.schedule import choice

LAYERS = 8
VARIANTS = ("limit", "unlimited", "per-op", "wgrad", "regather", "stretch")  # only this suite's
EXCHANGE_SHAPE = (256, 1024)  # a rank's 1 MiB, in fp32
_OF_THE_STEP = ("ours", "exact", "gemm", "torch", "dtensor")
_EXCHANGE_GBITS = 0.4
_SKEW_SECONDS = 2e-3
_COMMON_MEMORY = "TWO_HOSTS_COMMON_SHM"  # scripts/two_hosts.sh sets it to a tmpfs that both see

Timing = tuple[dict[str, Measurement], dict[str, Any]]  # at one rate, with the row's own figures


class _AcrossHosts(SharedMemoryBackend):
    """Shared memory between two "hosts" that are one machine."""

    name = "shm-across"
    automatic = False
    needs_call_agreement = False  # the descriptions would queue behind the bytes on the link

    def __init__(self, wire: Wire, device: torch.device) -> None:
        with mock.patch.dict(os.environ, TP_LAYERS_SHM_DIR=os.environ[_COMMON_MEMORY]):
            common = Wire(wire.group)
            common.open_agreement("setting up")
            super().__init__(common, device)


def check_arguments(command: Bench) -> None:
    for flag, values in (("--busy", command.busy), ("--gbits", command.gbits)):
        for value in values:
            if not 0.01 <= value <= 1000:
                raise UserError(f"{flag} must be from 0.01 to 1000, got {value}")
    Link(command.interface)


def time_exchange(command: Bench, device: torch.device) -> Iterator[Timing]:
    link = Link(command.interface)
    group = group_of(None, "pipeline")
    rows, width = EXCHANGE_SHAPE
    shard = torch.randn(rows, width, device=device)
    whole = shard.new_empty(group.size * rows, width)

    def skewed(variant: Variant) -> Variant:
        def run() -> None:
            if group.rank == group.size - 1:
                time.sleep(_SKEW_SECONDS)
            variant()

        return run

    def ours() -> None:
        ops.all_gather(shard, whole, [rows] * group.size, group.name)

    def over_sockets() -> None:
        with ring.carrying(whole.nbytes - shard.nbytes):
            pass

    with contextlib.closing(Ring(link)) as ring:
        variants = {
            "ours": skewed(ours),
            "torch": skewed(lambda: dist.all_gather(list(whole.split(rows)), shard)),
            "limit": skewed(over_sockets),
        }
        figures = {"bytes_sent": _bytes_sent(link, ours, device)}
        for gbits in command.gbits or (_EXCHANGE_GBITS,):
            yield _time_at(round(1e9 * gbits), link, variants, figures, command, device)


def time_step(command: Bench, step: dict[str, Variant], device: torch.device) -> Iterator[Timing]:
    """`step` has the variants of the step suite, or of the transformers suite."""
    link = Link(command.interface)
    figures = {"bytes_sent": _bytes_sent(link, step["ours"], device)}
    if "exact" in step:
        figures["exact_bytes_sent"] = _bytes_sent(link, step["exact"], device)
    rates = [1e9 * gbits for gbits in command.gbits]
    if command.busy or not rates:
        computation = measure({"gemm": step["gemm"]}, command.seconds / 8, device)["gemm"].seconds
        bits = 8 * figures.get("exact_bytes_sent", figures["bytes_sent"])
        rates += [bits / (busy * computation) for busy in command.busy or (1,)]

    variants = {name: step[name] for name in _OF_THE_STEP if name in step}
    variants |= {"unlimited": step["ours"], **with_each_schedule(step["ours"])}
    with contextlib.closing(Ring(link)) as ring:
        if device.type == "cpu" and _COMMON_MEMORY in os.environ:
            over_memory = on_backend(_AcrossHosts, step.get("exact", step["ours"]))
            # Megatron's own collectives still cross the link, and count among the bytes.
            beside = max(0, figures["bytes_sent"] - link.bytes_sent(over_memory, device))
            variants["limit"] = ring.carrying(beside)(over_memory)
        for rate in rates:
            yield _time_at(round(rate), link, variants, figures, command, device)


def time_against_stock(
    command: Bench, step: dict[str, Variant], device: torch.device
) -> Iterator[Timing]:
    """For the moe suite. At `busy` 1, the leaner dispatcher's bytes take stock's computation."""
    link = Link(command.interface)
    stock = {name: _bytes_sent(link, step[name], device) for name in DISPATCHERS}
    figures = {"bytes_sent": _bytes_sent(link, step["ours"], device), "stock_bytes_sent": stock}
    rates = [1e9 * gbits for gbits in command.gbits]
    if command.busy or not rates:
        computation = min(computing_seconds(step[name], device) for name in DISPATCHERS)
        rates += [8 * min(stock.values()) / (busy * computation) for busy in command.busy or (1,)]
    for rate in rates:
        yield _time_at(round(rate), link, step, figures, command, device)


def _bytes_sent(link: Link, variant: Variant, device: torch.device) -> int:
    sent = link.bytes_sent(variant, device)
    if sent < 1 << 12:
        raise UserError(f"the ranks do not talk over {link.interface}")
    return sent


def _time_at(
    bits_a_second: int,
    link: Link,
    variants: dict[str, Variant],
    figures: dict[str, Any],
    command: Bench,
    device: torch.device,
) -> Timing:
    def set_rate(variant: str) -> None:
        link.set_rate(None if variant in ("unlimited", "gemm") else bits_a_second)

    wanted = ("ours", "gemm", *(command.variants or variants))
    chosen = {name: variant for name, variant in variants.items() if name in wanted}
    try:
        choice.forget(group_of(None))  # ours, which comes first, is to choose for this rate
        for name, variant in chosen.items():
            set_rate(name)
            variant()  # so that no peak of memory includes what a first call sets up
        results = with_faster_stock(measure(chosen, command.seconds, device, set_rate))
        if command.timeline:
            set_rate("ours")
            with timeline(Path(command.out, "timeline")):
                dist.barrier()
                chosen["ours"]()
    finally:
        link.set_rate(None)

    link_seconds = 8 * figures["bytes_sent"] / bits_a_second
    figures = {**figures, "bits_a_second": bits_a_second, "link_seconds": link_seconds}
    if "unlimited" in results:
        exposed = map(operator.sub, results["ours"].samples, results["unlimited"].samples)
        figures["hidden"] = 1 - statistics.median(exposed) / link_seconds
    others = [name for name in ("gemm", "limit", "torch", "dtensor") if name in results]
    figures["over"] = {
        name: {other: result.over(results[other]) for other in others}
        | {"link": result.seconds / link_seconds}
        for name, result in results.items()
    }
    return results, figures
