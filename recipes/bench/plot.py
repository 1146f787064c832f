"""A benchmark's rows as a picture that needs no other page."""

from pathlib import Path

from tp_layers.recipes.bench.report import Row

_FASTER, _SLOWER = "#4c8fc9", "#d9604c"


def plot(rows: list[Row], title: str, path: Path) -> None:
    """A bar for each row's speed-up over what its user would run without us."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch
    from matplotlib.ticker import FixedLocator, NullLocator

    figure = Figure(figsize=(10, 1.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels, drawn = [], [1.0]
    for y, row in enumerate(rows):
        gain, own_gemm = (row["speedup"].get(name) for name in ("torch", "collective"))
        label = row.get("label") or f"{row['case']}, {row['shape']}, {row['dtype']}"
        labels.append(label + (f"\nagainst {row['against']}" if gain else ""))
        if gain:
            axes.barh(y, gain - 1, 0.6, left=1, color=_FASTER if gain >= 1 else _SLOWER)
            place = axes.get_yaxis_transform()
            axes.text(1.01, y, f"{gain:.2f}×", transform=place, va="center", weight="bold")
        if own_gemm:
            axes.plot(own_gemm, y, "D", color="black", markersize=5)
        drawn += filter(None, (gain, own_gemm))
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set(xlim=(min(drawn) / 1.1, max(drawn) * 1.1), ylim=(len(rows) - 0.5, -0.5))
    near = [0.6, 0.8, 1.25, 1.5, 3] if max(drawn) / min(drawn) < 6 else []
    axes.xaxis.set_major_locator(FixedLocator(sorted([*near, *(2.0**n for n in range(-5, 9))])))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(rows)), labels, fontsize=9)
    axes.set(xlabel="the other's time ÷ tp-layers' time", axisbelow=True)
    axes.grid(axis="x", alpha=0.3)
    figure.suptitle(title)
    alone = "the gain from communication alone (our matmul on both sides)"
    keys = [
        Patch(color=_FASTER, label="tp-layers is faster"),
        Patch(color=_SLOWER, label="tp-layers is slower"),
        Line2D([], [], marker="D", color="black", markersize=5, linestyle="", label=alone),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)
