"""Measurements as rows, and rows as a table and a plot."""

import statistics
from collections import defaultdict
from typing import Any

from tp_layers.recipes.bench.timing import Measurement

Row = dict[str, Any]

BASELINES = (
    "torch",
    "torch-fp32",
    "dtensor",
    "plain",
    "torch-gemm",
    "collective",
    "serial",
    "exact",
    "stock-moe",
)
DISPATCHERS = ("allgather", "alltoall")
_NOISE = 1.02  # an unfused time this close to the GEMM's leaves nothing to hide
LEGEND = """\
Speed-ups are over: torch = torch's collectives and matmuls (stock Megatron for a step, nn.LSTM for
an LSTM); collective = torch's collectives with our GEMM; serial = our transport and GEMM, unfused.
/gemm is our time over that with no communication. hidden = 1 − (ours − gemm) / (serial − gemm), or
in the link suite 1 − (ours − ours on the unlimited link) / the link's time, which is ours'
bytes ÷ the rate. There, limit = plain sockets carry those bytes while the step uses shared memory.
For transformers, torch = its tp_plan, dtensor = parallelize_module, plain = our plain modules, and
torch-gemm = ours with torch's GEMM. exact = ours without --coc-compress. With experts, torch is the
faster of stock's dispatchers, and stock-moe = ours with the experts left to stock's all-to-all.
MiB is the growth of memory at a call's peak, ours/torch."""


def with_faster_stock(results: dict[str, Measurement]) -> dict[str, Measurement]:
    """Of Megatron's dispatchers, the faster one is the baseline."""
    stock = [results[name] for name in DISPATCHERS if name in results]
    return results | ({"torch": min(stock, key=lambda result: result.seconds)} if stock else {})


def summarize(results: dict[str, Measurement], **labels: Any) -> Row:
    ours, gemm, serial = results["ours"], results.get("gemm"), results.get("serial")
    hidden = None
    if gemm and serial and serial.over(gemm) > _NOISE:
        hidden = 1 - (ours.over(gemm) - 1) / (serial.over(gemm) - 1)
    return {
        **labels,
        "seconds": {name: result.seconds for name, result in results.items()},
        "rounds": {name: len(result.samples) for name, result in results.items()},
        "peak_bytes": {name: result.peak_bytes for name, result in results.items()},
        "speedup": {name: results[name].over(ours) for name in BASELINES if name in results},
        "over_gemm": gemm and ours.over(gemm),
        "hidden": hidden,
    }


def summarize_link(
    results: dict[str, Measurement], figures: dict[str, Any], case: str, **labels: Any
) -> Row:
    case = f"{case}, {figures['bits_a_second'] / 1e9:.2f} Gbit/s"
    return summarize(results, case=case, **labels) | figures


def heading() -> str:
    return _line("case", "shape", "dtype", "backend", "ms", *BASELINES, "/gemm", "hidden", "MiB")


def line(row: Row) -> str:
    peaks = (row["peak_bytes"].get(name) for name in ("ours", "torch"))
    return _line(
        *(row[key] for key in ("case", "shape", "dtype", "backend")),
        f"{1e3 * row['seconds']['ours']:.3f}",
        *(_ratio(row["speedup"].get(name)) for name in BASELINES),
        _ratio(row["over_gemm"]),
        "-" if row["hidden"] is None else f"{row['hidden']:.0%}",
        "/".join(map(_mib, peaks)),
    )


def link_lines(row: Row) -> list[str]:
    """For a row of the link suite, each variant's time over that of the others."""
    if "over" not in row:
        return []
    sent = f"  ours sends {row['bytes_sent'] / 2**20:.1f} MiB"
    if "exact_bytes_sent" in row:
        sent += f", {row['bytes_sent'] / row['exact_bytes_sent']:.3f}× the exact step's bytes"
    for name, size in row.get("stock_bytes_sent", {}).items():
        sent += f", {name} {size / 2**20:.1f}"
    others = list(row["over"]["ours"])
    table = [["", "rounds", "ms", *(f"/{other}" for other in others), "MiB"]]
    for name, over in row["over"].items():
        time = f"{1e3 * row['seconds'][name]:.1f}"
        ratios = [_ratio(over[other]) for other in others]
        table.append([name, row["rounds"][name], time, *ratios, _mib(row["peak_bytes"][name])])
    return [
        f"{sent}. The link's time is {1e3 * row['link_seconds']:.1f} ms",
        *("".join(f"{cell:>11}" for cell in cells) for cells in table),
    ]


def mean_lines(rows: list[Row]) -> list[str]:
    """Geometric means over the shapes."""

    def mean(values: list[float | None]) -> str:
        return "-" if None in values else _ratio(statistics.geometric_mean(filter(None, values)))

    groups = defaultdict(list)
    for row in rows:
        groups[row["case"], row["dtype"]].append(row)
    return [
        _line(
            *(case, "geometric mean", dtype, "", ""),
            *(mean([row["speedup"].get(name) for row in group]) for name in BASELINES),
            mean([row["over_gemm"] for row in group]),
        )
        for (case, dtype), group in groups.items()
        if len(group) > 1
    ]


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}×"


def _mib(size: float | None) -> str:
    return "-" if size is None else f"{size / 2**20:.0f}"


def _line(case: str, shape: str, dtype: str, backend: str, *numbers: str) -> str:
    return f"{case:24} {shape:16}{dtype:6}{backend:9}" + "".join(f"{n:>11}" for n in numbers)
