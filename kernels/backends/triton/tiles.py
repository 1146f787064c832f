"""How a product is cut into tiles, and how many programs share them."""

import functools
from typing import NamedTuple

import torch

from tp_layers.kernels.comm.rounds import ceil_div


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int  # blocks of k that are loaded ahead
    cost: float  # the time for one tile, against the architecture's largest; an estimate


class Architecture(NamedTuple):
    tiles: tuple[Tiles, ...]  # from large to small
    has_tma: bool
    block: tuple[int, int] = (16, 256)  # of a pass over memory: 16 bytes for each thread


ARCHITECTURES = {
    # A100, with 163 KiB of shared memory for a program. Without TMA, larger tiles spill.
    "sm_80": Architecture(
        (Tiles(128, 128, 64, 8, 4, 1), Tiles(32, 64, 64, 4, 4, 0.28)), has_tma=False
    ),
    # The other GPUs since Ampere, with 99 KiB
    "sm_86": Architecture(
        (Tiles(128, 128, 64, 8, 3, 1), Tiles(32, 64, 64, 4, 4, 0.25)), has_tma=False
    ),
    # H100 and H200, with 227 KiB
    "sm_90": Architecture(
        (
            Tiles(128, 256, 64, 8, 4, 1),
            Tiles(128, 128, 64, 8, 5, 0.58),
            Tiles(64, 64, 64, 4, 6, 0.24),
        ),
        has_tma=True,
    ),
    # B200, with 227 KiB
    "sm_100": Architecture(
        (
            Tiles(128, 256, 64, 8, 4, 1),
            Tiles(128, 128, 64, 8, 5, 0.62),
            Tiles(64, 64, 64, 4, 6, 0.3),
        ),
        has_tma=True,
    ),
    # Its time goes with the number of operations, much more than with their size.
    "interpreter": Architecture(
        (Tiles(256, 256, 256, 1, 1, 1), Tiles(32, 32, 32, 1, 1, 0.2)),
        has_tma=True,
        block=(128, 256),
    ),
}

# A waiting kernel leaves these multiprocessors free, in case the driver runs a copy as a kernel.
SPARE_PROCESSORS = 2


class Machine(NamedTuple):
    architecture: Architecture
    programs: int  # the most that a kernel starts: one for each multiprocessor, but for the spare

    def cut(self, rows: tuple[int, ...], columns: int, aligned: bool) -> tuple[Tiles, int]:
        """The tiles that finish runs of `rows` × `columns` soonest, and the number of programs.

        Operands that are not `aligned` are loaded element by element, which takes so many
        registers that only the smallest tiles fit.
        """
        return _cut(self, rows, columns, aligned)

    def pass_over(self, rows: int, columns: int) -> tuple[tuple[int], dict[str, int]]:
        """The grid and the options of a kernel that only reads and writes a matrix."""
        m, n = self.architecture.block
        blocks = ceil_div(rows, m) * ceil_div(columns, n)
        return (max(1, min(blocks, self.programs)),), {"M": m, "N": n, **threads(16)}


@functools.lru_cache(maxsize=1024)
def _cut(machine: Machine, rows: tuple[int, ...], columns: int, aligned: bool) -> tuple[Tiles, int]:
    def count(tiles: Tiles) -> int:
        return max(1, sum(ceil_div(run, tiles.m) for run in rows) * ceil_div(columns, tiles.n))

    def waves(tiles: Tiles) -> int:
        return ceil_div(count(tiles), machine.programs)

    choices = machine.architecture.tiles
    best = min(choices, key=lambda tiles: waves(tiles) * tiles.cost) if aligned else choices[-1]
    return best, ceil_div(count(best), waves(best))  # no more programs than that many waves need


def threads(warps: int) -> dict[str, int]:
    """A program has its multiprocessor's registers to itself. Untold, ptxas spills to save some."""
    return {"num_warps": warps, "maxnreg": min(255, 65536 // (32 * warps))}


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return Machine(ARCHITECTURES["interpreter"], programs=3)
    gpu = torch.cuda.get_device_properties(device)
    name = {8: "sm_86" if gpu.minor else "sm_80", 9: "sm_90", 10: "sm_100"}.get(gpu.major, "sm_86")
    return Machine(ARCHITECTURES[name], max(1, gpu.multi_processor_count - SPARE_PROCESSORS))
