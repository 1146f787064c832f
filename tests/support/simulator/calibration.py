"""The published kernel times that the model's rates are fitted to, and how far it is from them.

They are from the README of github.com/yifuwang/symm-mem-recipes: an all-gather and a GEMM in bf16
on 8 H100s with NVSwitch and HBM2e, once limited to 500 W and once to 650 W.
"""

import math
import statistics
from types import SimpleNamespace

from tp_layers.kernels.backends.triton import tiles

from simulator import timeline, triton_kernels
from simulator.timeline import AT_500_W, AT_650_W, US
from simulator.trace import Barrier, Collective, Gemm, Messages

RANKS = 8
KERNELS = ("cuBLAS", "Triton's GEMM", "NCCL + cuBLAS", "Triton, fused")
# (m, n, k): the microseconds of each of KERNELS
PUBLISHED = {
    AT_500_W: {
        (4096, 1792, 4096): (105, 125, 230, 213),
        (8192, 1792, 4096): (194, 236, 416, 318),
        (16384, 1792, 4096): (391, 434, 819, 514),
        (4096, 3584, 8192): (403, 483, 652, 543),
        (8192, 3584, 8192): (828, 849, 1291, 948),
        (16384, 3584, 8192): (1672, 1655, 2541, 1846),
        (4096, 6656, 16384): (1558, 1595, 2077, 1776),
        (8192, 6656, 16384): (2879, 2953, 3847, 3243),
        (16384, 6656, 16384): (5842, 5948, 7801, 6538),
    },
    AT_650_W: {
        (4096, 1792, 4096): (100, 142, 223, 211),
        (8192, 1792, 4096): (186, 198, 393, 293),
        (16384, 1792, 4096): (363, 363, 748, 485),
        (4096, 3584, 8192): (376, 392, 587, 453),
        (8192, 3584, 8192): (746, 706, 1168, 821),
        (16384, 3584, 8192): (1502, 1403, 2306, 1566),
        (4096, 6656, 16384): (1358, 1425, 1858, 1615),
        (8192, 6656, 16384): (2567, 2656, 3533, 2907),
        (16384, 6656, 16384): (5249, 5375, 6982, 5814),
    },
}


def modelled(machine, m, n, k):
    """The seconds of each of KERNELS, launched as in that benchmark."""
    memory_bytes = 2 * (m * k + k * n + m * n)
    cublas = Gemm(m, n, k, 1, memory_bytes)
    rows = (m // RANKS,) * RANKS
    tile, programs = tiles.Machine(triton_kernels.H100, machine.sms).cut(rows, n, aligned=True)

    def ends(device, works):
        found = [0.0]
        for work in works:
            found.append(device.run(work, found[-1])[1])
        return found[1:]

    def triton(device, at, sizes, arrivals):
        copies = SimpleNamespace(sizes=sizes, arrivals=arrivals)
        kernel = triton_kernels.Gather(programs, memory_bytes, tile, rows, copies, n, k)
        return device.run(kernel, at)[1]

    # A barrier, and then the copy engines pull each peer's rows beside one persistent kernel.
    device = timeline.Device(machine)
    sizes = [2 * rows[0] * k] * (RANKS - 1)
    pulls = [Messages([], [(1, size)], by_copy_engine=True) for size in sizes]
    start, *arrivals = ends(device, [Barrier(), *pulls])
    return (
        ends(timeline.Device(machine), [cublas])[-1],
        triton(timeline.Device(machine), 0, [], [0] * (RANKS - 1)),
        ends(timeline.Device(machine), [Collective(2 * m * k, RANKS, 1), cublas])[-1],
        triton(device, start, sizes, arrivals),
    )


def ratios(machine, table):
    """For each shape, the modelled times over the published ones."""
    return [
        [ours / (theirs * US) for ours, theirs in zip(modelled(machine, *shape), row, strict=True)]
        for shape, row in table.items()
    ]


def misfit(machine, table):
    """What the fit minimises."""
    return sum(math.log(ratio) ** 2 for row in ratios(machine, table) for ratio in row)


def errors():
    """{what: (the mean error, the largest)} over both tables."""
    rows = [row for machine, table in PUBLISHED.items() for row in ratios(machine, table)]
    columns = dict(zip(KERNELS, zip(*rows, strict=True), strict=True))
    columns["the speed-up from fusing"] = [stock / fused for *_, stock, fused in rows]
    sizes = {name: [abs(ratio - 1) for ratio in column] for name, column in columns.items()}
    return {name: (statistics.mean(found), max(found)) for name, found in sizes.items()}
