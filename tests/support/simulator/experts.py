"""Two layers of routed experts on fake GPUs, forward and backward, with even routing.

Fake tensors have no values, so the counts that the host reads are those that are expected. Stock's
dispatchers cannot run on them, and the baseline is our own layer with nothing overlapped.
"""

import math
import multiprocessing
import os
from typing import NamedTuple
from unittest import mock

import torch

from tp_layers.kernels.backends.plain import PlainBackend
from tp_layers.kernels.moe import routing
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.group import group_of
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.layer import routed_experts

from simulator import blocks, engine, fake_gpu, timeline
from simulator.cases import BF16
from simulator.trace import MemoryPass

TOKENS = 4096  # on each rank


class Mixture(NamedTuple):
    name: str
    width: int
    ffn: int
    experts: int
    top_k: int


MIXTRAL = Mixture("Mixtral 8x7B", 4096, 14336, 8, 2)
QWEN = Mixture("Qwen3-30B", 2048, 768, 128, 8)
ROWS = {  # the host and the ranks
    "EP 8, NVLink": (timeline.AT_650_W, 8),
    "EP 8, PCIe": (timeline.AT_650_W._replace(link=timeline.PCIE), 8),
    "EP 8, PCIe, many hardware queues": (
        timeline.AT_650_W._replace(link=timeline.PCIE, one_queue=False),
        8,
    ),
}


def _expected_totals(model, ranks):
    own, parts = model.experts // ranks, routing.PARTS
    missed = math.comb(model.experts - own, model.top_k) / math.comb(model.experts, model.top_k)
    each = TOKENS // parts * model.top_k // model.experts
    rows = [[[round(TOKENS // parts * (1 - missed))] * ranks] * parts] * ranks
    tokens = ranks * TOKENS
    return (
        [[ranks * each] * own] * parts,
        [[each] * own] * parts,
        rows,
        tokens,
        tokens * model.top_k,
        0,
    )


def _weighted_swiglu(x, probs):
    works = [MemoryPass(n * x.nbytes // 2) for n in (3, 5)]
    return blocks._Kernel.apply(works, (len(x), x.shape[1] // 2), x, probs)


def _step(model, ranks):
    def projection(*shape):
        stack = [torch.empty(shape, **BF16, requires_grad=True) for _ in range(own)]
        return Projection(tuple(stack))

    own = model.experts // ranks
    up = projection(2 * model.ffn, model.width)
    experts = Experts(up, _weighted_swiglu, projection(model.width, model.ffn))
    x = torch.empty(TOKENS, model.width, **BF16, requires_grad=True)
    probs = torch.empty(TOKENS, model.experts, **BF16, requires_grad=True)
    chosen = torch.empty(TOKENS, model.experts, dtype=torch.bool, device=fake_gpu.DEVICE)

    def step():
        y = x
        for _ in range(2):
            found = routing.count_tokens(
                group_of(None), routing.Placement(model.experts, ranks), chosen
            )
            y = routed_experts(y, probs, found, experts)
        torch.autograd.grad(y, [x], y.detach())

    return step


def traces(machine, ranks, model, **environment):
    """As by default, and with nothing overlapped. Reading any other value would raise."""
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if machine.one_queue else "32"}
    with (
        fake_gpu.fake_gpu(machine, ranks, TP_LAYERS_SCHEDULE="", **queues, **environment) as gpu,
        engine.on_fake_devices(),
        mock.patch.object(tuning, "_REPEATS", 1),
        mock.patch.object(blocks._Kernel, "gpu", gpu, create=True),
        mock.patch.object(routing, "_on_host", lambda *_: _expected_totals(model, ranks)),
    ):
        step = _step(model, ranks)
        step()
        overlapped = gpu.record(step)
        with mock.patch.object(PlainBackend, "overlaps", False):
            return overlapped, gpu.record(step)


def _predict(name):
    machine, ranks = ROWS[name]
    pairs = [traces(machine, ranks, model) for model in (MIXTRAL, QWEN)]
    return [timeline.seconds(b, machine) / timeline.seconds(a, machine) for a, b in pairs]


def show():
    """Prints the predictions. Returns the names of the rows in which overlap loses."""
    print(f"\nPREDICTED for experts, {TOKENS:,} tokens a rank: over our own layer without overlap")
    print(f"{'':40}" + "".join(f"{model.name:>13}" for model in (MIXTRAL, QWEN)))
    losing = []
    with multiprocessing.get_context("fork").Pool(min(8, os.cpu_count())) as pool:
        predictions = pool.map(_predict, ROWS)
    for name, ratios in zip(ROWS, predictions, strict=True):
        print(f"{name:40}" + "".join(f"{ratio:12.2f}×" for ratio in ratios), flush=True)
        if min(ratios) < 0.98:
            losing.append(f"experts, {name}")
    return losing
