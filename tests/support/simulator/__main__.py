"""`make simulate`: prints the predictions. It exits with 1 if code races, if a default is
predicted to lose to stock, or if int8 is predicted to gain little on a slow link."""

import multiprocessing
import os
import sys
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from simulator import blocks, calibration, experts, lstm
from simulator.cases import LLAMA_8B, LLAMA_70B, async_tp_gain, decoding, speed_ups
from simulator.fake_gpu import RaceError
from simulator.timeline import AT_500_W, AT_650_W, ETHERNET, PCIE, SLOW_PCIE

MODELS = LLAMA_8B, LLAMA_70B
PEER, TRITON, INT8 = {"backend": "peer"}, {"backend": "triton"}, {"compress": "int8"}
NO_LOSS = 0.98


def hosts(*links, **settings):
    """Those that a range spans: both fits, and other values for what was only assumed."""
    fits = [fit._replace(**settings) for fit in (AT_650_W, AT_500_W)]
    fits = [fit._replace(link=link) for link in links for fit in fits] or fits
    fits += [fit._replace(nccl_sms=2 * fit.nccl_sms) for fit in fits]
    return fits + [fit.with_host_time(2) for fit in fits]


NVLINK, ON_PCIE = hosts(), hosts(PCIE, SLOW_PCIE)
MANY_QUEUES, ON_ETHERNET = hosts(one_queue=False), hosts(network=ETHERNET)


class Row(NamedTuple):
    name: str
    predict: Callable  # a model -> its ratio on each host, first the one that chose the backends
    least: float = NO_LOSS  # of that first ratio


def training(machines, ranks, **options):
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if machines[0].one_queue else "32"}
    return lambda model: speed_ups(machines, ranks, model, **options, **queues)


ROWS = [
    *(Row(f"TP {ranks}, NVLink", training(NVLINK, ranks)) for ranks in (8, 4, 2)),
    *(Row(f"TP {ranks}, PCIe", training(ON_PCIE, ranks)) for ranks in (8, 4, 2)),
    Row("TP 16, two hosts", training(NVLINK, 16)),
    Row("TP 16, two hosts on Ethernet", training(ON_ETHERNET, 16)),
    Row("TP 8, no sequence parallelism", training(NVLINK, 8, sequence_parallel=False)),
    Row("TP 8, many hardware queues", training(MANY_QUEUES, 8)),
    Row("TP 8, timing off", training(NVLINK, 8, TP_LAYERS_TUNE="0")),
    Row("Decoding, in a captured graph", lambda m: decoding([h.captured() for h in NVLINK], m)),
    Row("Decoding, eager", lambda model: decoding(NVLINK, model)),
    *(Row(f"int8, TP {n}, PCIe", training(ON_PCIE, n, options=INT8), 1.2) for n in (8, 4, 2)),
    Row("int8, TP 16, two hosts on Ethernet", training(ON_ETHERNET, 16, options=INT8), 1.2),
    Row("int8, TP 16, two hosts", training(NVLINK, 16, options=INT8), least=0),
    Row("int8, TP 8, NVLink", training(NVLINK, 8, options=INT8), least=0),
    Row("peer, TP 8", training(NVLINK, 8, options=PEER), least=0),
    Row("triton, TP 8, many hardware queues", training(MANY_QUEUES, 8, options=TRITON), least=0),
    Row("triton, TP 8, copies in the one queue", training(NVLINK, 8, options=TRITON), least=0),
]


BLOCK_ROWS = {  # the hosts, the ranks, and options
    "TP 8, NVLink": (NVLINK, 8, {}),
    "TP 2, PCIe": (ON_PCIE, 2, {}),
    "TP 2, PCIe, many hardware queues": (hosts(PCIE, SLOW_PCIE, one_queue=False), 2, {}),
    "TP 4, PCIe": (ON_PCIE, 4, {}),
    "TP 2, PCIe, no sequence parallelism": (ON_PCIE, 2, {"sequence_parallel": False}),
    "TP 16, two hosts": (NVLINK, 16, {}),
}


def _predict_blocks(name):
    machines, ranks, options = BLOCK_ROWS[name]
    return [ratios for m in MODELS for ratios in blocks.speed_ups(machines, ranks, m, **options)]


def _predict(index):
    return [ROWS[index].predict(model) for model in MODELS]


def show_the_instrument():
    for name, machine in {"At 500 W": AT_500_W, "At 650 W": AT_650_W}.items():
        rates = machine.link._asdict() | machine._asdict()
        numbers = (f"{key}={n:g}" for key, n in rates.items() if key not in ("link", "network"))
        print(textwrap.fill(f"{name}: {', '.join(numbers)}", 100, subsequent_indent="    "))
    print("\nIts error on the published times that it was fitted to: the mean, and the largest")
    for name, (mean, largest) in calibration.errors().items():
        print(f"{name:40}{mean:13.1%}{largest:13.1%}")
    print("Not fitted: torch's async TP on a whole Llama-3 70B step, where 1.09× was measured")
    print(f"{'predicted':40}{async_tp_gain():12.2f}×\n")


def show_predictions():
    """Returns the names of the rows that fall short."""
    print("PREDICTED speed-up over stock Megatron: a layer's four linears, 8,192 tokens, bf16")
    print(f"{'':40}" + "".join(f"{model.name:>13}" for model in MODELS), flush=True)
    losing = []
    with multiprocessing.get_context("fork").Pool(min(8, os.cpu_count())) as pool:
        for row, by_model in zip(ROWS, pool.imap(_predict, range(len(ROWS))), strict=True):
            cells = (f"{min(ratios):.2f}–{max(ratios):.2f}×" for ratios in by_model)
            print(f"{row.name:40}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
            if any(ratios[0] < row.least for ratios in by_model):
                losing.append(row.name)
    return losing


def show_blocks():
    """Returns the names of the rows in which the default loses to overlap within each op."""
    print(f"\nPREDICTED for {blocks.LAYERS} whole layers: overlap within each op, then the default")
    print(f"{'':40}" + "".join(f"{model.name:>26}" for model in MODELS), flush=True)
    losing = []
    with multiprocessing.get_context("fork").Pool(min(8, os.cpu_count())) as pool:
        for name, found in zip(BLOCK_ROWS, pool.imap(_predict_blocks, BLOCK_ROWS), strict=True):
            cells = (f"{min(ratios):.2f}–{max(ratios):.2f}×" for ratios in found)
            print(f"{name:40}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
            if any(found[at + 1][0] < NO_LOSS * found[at][0] for at in (0, 2)):
                losing.append(f"{name}, whole layers")
    return losing


def main():
    try:
        show_the_instrument()
        failed = show_predictions() + show_blocks() + experts.show() + lstm.show()
    except RaceError as error:
        print(f"simulate: a race: {error}")
        return 1
    verdict = f"FAILED {'; '.join(failed)}" if failed else "no prediction falls short"
    print(f"simulate: {verdict}, no races")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
