"""`make simulate`: prints the predictions, and exits with 1 if a target is missed or code races."""

import math
import multiprocessing
import os
import sys
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from simulator import lstm
from simulator.cases import LLAMA_8B, LLAMA_70B, async_tp_gain, decoding, speed_up
from simulator.fake_gpu import RaceError
from simulator.timeline import ETHERNET, NETWORK, NVLINK, PCIE, US, Machine
from simulator.triton_kernels import GEMM_RATE

MODELS = LLAMA_8B, LLAMA_70B
H100, ON_PCIE = Machine(), Machine(link=PCIE)
MANY_QUEUES, TRITON = H100._replace(one_queue=False), {"backend": "triton"}
ON_ETHERNET, INT8 = H100._replace(network=ETHERNET), {"compress": "int8"}


class Row(NamedTuple):
    name: str
    predict: Callable  # a model -> its ratio
    least: float = 0.98
    most: float = math.inf


def training(machine, ranks, **options):
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if machine.one_queue else "32"}
    return lambda model: speed_up(machine, ranks, model, **options, **queues)


ROWS = [
    Row("TP 8, NVLink", training(H100, 8), least=1.15),
    *(Row(f"TP {ranks}, NVLink", training(H100, ranks)) for ranks in (4, 2)),
    *(Row(f"TP {ranks}, PCIe", training(ON_PCIE, ranks)) for ranks in (8, 4, 2)),
    Row("TP 16, two hosts", training(H100, 16)),
    Row("TP 8, no sequence parallelism", training(H100, 8, sequence_parallel=False)),
    Row("TP 8, many hardware queues", training(MANY_QUEUES, 8)),
    Row("TP 8, copies as slow to start as NCCL", training(H100._replace(copy_start=8 * US), 8)),
    Row("TP 8, timing off", training(H100, 8, TP_LAYERS_TUNE="0")),
    Row("Decoding, in a captured graph", lambda model: decoding(model)[0]),
    Row("Decoding, eager", lambda model: decoding(model)[1]),
    Row(
        "Decoding in our own layers, host time",
        lambda model: decoding(model, backend="plain")[2],
        0,
        most=2,
    ),
    *(Row(f"int8, TP {n}, PCIe", training(ON_PCIE, n, options=INT8), 1.2) for n in (8, 4, 2)),
    Row("int8, TP 16, two hosts", training(H100, 16, options=INT8), least=0),
    Row("TP 16, two hosts on Ethernet", training(ON_ETHERNET, 16)),
    Row("int8, TP 16, two hosts on Ethernet", training(ON_ETHERNET, 16, options=INT8), 1.2),
    Row("int8, TP 8, NVLink", training(H100, 8, options=INT8), least=0),
    Row("triton, TP 8, many hardware queues", training(MANY_QUEUES, 8, options=TRITON), least=0),
    Row("triton, TP 8, copies in the one queue", training(H100, 8, options=TRITON), least=0),
]


def _predict(index):
    return [ROWS[index].predict(model) for model in MODELS]


def main():
    print("PREDICTED speed-up over stock Megatron: a layer's four linears, 8,192 tokens, bf16")
    for name, rates in {
        "H100": H100,
        "NVLink": NVLINK,
        "PCIe": PCIE,
        "network": NETWORK,
        "Ethernet": ETHERNET,
    }.items():
        numbers = (
            f"{key}={value:g}"
            for key, value in rates._asdict().items()
            if key not in ("link", "network")
        )
        print(textwrap.fill(f"{name}: {', '.join(numbers)}", 100, subsequent_indent="    "))
    print(f"triton: GEMMs at {GEMM_RATE}× cuBLAS's rate, which is its aim and not a measurement\n")
    print(f"{'':40}" + "".join(f"{model.name:>13}" for model in MODELS) + "   target")
    missed = []

    def show(name, ratios, least, most):
        target = f"{least} to {most}" if most < math.inf else f"at least {least}"
        target = target if least or most < math.inf else "none"
        print(f"{name:40}" + "".join(f"{r:12.2f}×" for r in ratios) + f"   {target}", flush=True)
        if not all(least <= ratio <= most for ratio in ratios):
            missed.append(name)

    try:
        with multiprocessing.get_context("fork").Pool(min(8, os.cpu_count())) as pool:
            for row, ratios in zip(ROWS, pool.imap(_predict, range(len(ROWS))), strict=True):
                show(row.name, ratios, row.least, row.most)
        print("\nThe instrument against a published figure, 1.09× for a whole Llama-3 70B step:")
        show("torch's async TP over its plain TP", [async_tp_gain()], 1.05, 1.13)
        missed += lstm.show()
    except RaceError as error:
        print(f"simulate: a race: {error}")
        return 1
    verdict = f"missed {'; '.join(missed)}" if missed else "every predicted target met"
    print(f"simulate: {verdict}, no races")
    return int(bool(missed))


sys.exit(main())
