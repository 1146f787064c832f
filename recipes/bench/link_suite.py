"""How much of a slow link's time a whole step hides.

It counts the bytes that an exact step sends, and then limits the interface to the rate at which
they take `busy` times the step's computation. Run it on the link of scripts/two_hosts.sh.

ours, torch   patched and stock Megatron on the limited link
exact         with --coc-compress, ours without it on the limited link
unlimited     ours without the limit
gemm          ours with the communication removed: the computation
"""

import operator
import statistics
import subprocess
from typing import Any

import psutil
import torch
import torch.distributed as dist

from tp_layers.recipes.bench.timing import Measurement, Variant, measure
from tp_layers.recipes.errors import UserError

_LIMITED = ("ours", "torch", "exact")


def check_arguments(interface: str, busy: float) -> None:
    if not 0.01 <= busy <= 100:
        raise UserError(f"--busy must be from 0.01 to 100, got {busy}")
    if interface not in psutil.net_io_counters(pernic=True):
        raise UserError(
            "the link suite limits the rate of a network interface, named by --interface. Run: "
            "scripts/two_hosts.sh none bench link --interface wire"
        )
    if "noqueue" not in _tc("show", interface):
        raise UserError(
            f"{interface} has a queueing discipline, which the link suite would replace"
        )


def measure_hidden(
    interface: str, busy: float, step: dict[str, Variant], seconds: float, device: torch.device
) -> tuple[dict[str, Measurement], dict[str, Any]]:
    """The times, and the row's own figures. `step` has the step suite's variants."""
    computation = measure({"gemm": step["gemm"]}, seconds / 8, device)["gemm"].seconds
    bytes_sent = _bytes_sent(interface, step["ours"], device)
    if bytes_sent < 1 << 12:
        raise UserError(f"the ranks do not talk over {interface}")
    figures: dict[str, Any] = {"bytes_sent": bytes_sent}
    if "exact" in step:
        figures["exact_bytes_sent"] = _bytes_sent(interface, step["exact"], device)
    bits_a_second = round(8 * figures.get("exact_bytes_sent", bytes_sent) / (busy * computation))

    def set_rate(variant: str) -> None:
        rate = f"{bits_a_second}bit burst 128kb latency 100ms"
        if variant in _LIMITED:
            _tc("replace", interface, f"root tbf rate {rate}")
        elif "noqueue" not in _tc("show", interface):
            _tc("delete", interface, "root")

    variants: dict[str, Variant] = {
        name: step[name] for name in (*_LIMITED, "gemm") if name in step
    }
    try:
        results = measure({**variants, "unlimited": step["ours"]}, seconds, device, set_rate)
    finally:
        set_rate("unlimited")
    exposed = statistics.median(
        map(operator.sub, results["ours"].samples, results["unlimited"].samples)
    )
    hidden = 1 - exposed / (8 * bytes_sent / bits_a_second)
    return results, {**figures, "bits_a_second": bits_a_second, "hidden": hidden}


def _bytes_sent(interface: str, step: Variant, device: torch.device) -> int:
    """In one step, by the rank that sends most."""

    def counter() -> int:
        dist.barrier()
        return psutil.net_io_counters(pernic=True)[interface].bytes_sent

    step()
    before = counter()
    step()
    sent = torch.tensor(counter() - before, device=device)
    dist.all_reduce(sent, dist.ReduceOp.MAX)
    return int(sent)


def _tc(verb: str, interface: str, rest: str = "") -> str:
    line = ["tc", "qdisc", verb, "dev", interface, *rest.split()]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"`{' '.join(line)}` failed, and it needs root: {done.stderr.strip()}")
    return done.stdout
