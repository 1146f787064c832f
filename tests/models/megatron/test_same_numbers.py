"""Patched against stock Megatron: loss and gradient norm over several optimizer steps.

Stock has none of our repairs. Without them and apex it has neither sequence parallelism nor
accumulation fusion, so it trains the same model without those, which change no number.
"""

import contextlib
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import nn

from tp_layers import stats
from tp_layers.models import patch_megatron
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron.compat.norms import WrappedTorchNorm

from megatron_models import DEVICE, OLDEST, build, on_cpu_only, start, train, unrepaired
from ranks import on_ranks, run_ranks

DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FUSION = {"gradient_accumulation_fusion": True}
CASES = {
    **{f"{kind} tp{tp}": (tp, {"kind": kind}) for kind in ("gpt", "llama") for tp in (1, 2, 4)},
    **{f"{kind} tp2": (2, {"kind": kind, "tied": kind != "moe"}) for kind in ("bert", "t5", "moe")},
    **{
        f"{k} no sp": (2, {"kind": k, "sequence_parallel": False})
        for k in ("gpt", "llama", "bert", "t5")
    },
    "moe tp1": (1, {"kind": "moe", **FUSION}),
    "moe fusion": (2, {"kind": "moe", **FUSION}),
    "pp x tp": (4, {"pp": 2, "tied": True, **FUSION}),
    "dp x tp": (4, {"dp": 2, "overlap": True, "tied": True, **FUSION}),
    "bf16": (2, {"dtype": torch.bfloat16, **FUSION}),
    "fp16": (2, {"dtype": torch.float16}),
    "tied": (2, {"tied": True}),
    "gather_output": (2, {"parallel_output": False, "sequence_parallel": not OLDEST}),
    "full recompute": (2, FULL | DROPOUT | FUSION),
    "selective recompute": (2, {"recompute_granularity": "selective", **DROPOUT}),
    "lora": (2, {"lora": True, **FUSION}),
    "changing lengths": (2, {"lengths": (8, 16, 2)}),
    "keep gathered": (2, {"patch": {"keep_gathered": True}, **FUSION}),
    "pipeline": (2, {"patch": {"backend": "pipeline", "chunks": 3}, **FUSION}),
    "int8": (2, {"patch": {"backend": "pipeline", "compress": "int8"}, **FULL, **FUSION}),
}


class Lora(nn.Module):
    """A frozen layer, and an adapter that is a pair of Megatron's own linears."""

    def __init__(self, base):
        super().__init__()
        config, self.base = base.config, base
        self.down = nn.Linear(base.input_size, 4, bias=False, device=DEVICE)
        self.down.weight.sequence_parallel = True
        self.up = ColumnParallelLinear(
            4, base.output_size, config=config, init_method=config.init_method, bias=False
        )

    def forward(self, x):
        y, bias = self.base(x)
        return y + self.up(self.down(x))[0], bias


@contextlib.contextmanager
def apex_norms():
    """Stands in for apex's LayerNorm, which flags its parameters for sequence parallelism."""

    def layer_norm(cls, config, hidden_size, eps=1e-5):
        norm = nn.LayerNorm(hidden_size, eps)
        norm.weight.sequence_parallel = norm.bias.sequence_parallel = True
        return norm

    with mock.patch.object(WrappedTorchNorm, "__new__", layer_norm):
        yield


def compare(pp=1, dp=1, overlap=False, lengths=(16, 16), lora=False, patch=None, **options):
    def run(**changes):
        model = build(**options | changes)
        if lora:
            for layer in model.requires_grad_(False).decoder.layers:
                layer.mlp.linear_fc1 = Lora(layer.mlp.linear_fc1)
        before = Counter(stats())
        return train(model, lengths=lengths, overlap=overlap), Counter(stats()) - before

    start(pp, dp)
    # Megatron's experts insist on sequence parallelism, and it decides dropout's masks.
    is_needed = options.get("kind") == "moe" or "hidden_dropout" in options
    with unrepaired(), apex_norms() if is_needed else contextlib.nullcontext():
        assert not repairs.applied()
        sequence_parallel = is_needed and dist.get_world_size() > 1
        stock, stock_calls = run(
            sequence_parallel=sequence_parallel, gradient_accumulation_fusion=False
        )
    patch_megatron(**patch or {})
    fused, calls = run()
    tolerance = {torch.bfloat16: 2e-2, torch.float16: 3e-3}.get(options.get("dtype"), 1e-5)
    if "compress" in (patch or {}):
        assert not torch.allclose(fused, stock, rtol=tolerance, atol=0), "nothing was rounded"
        tolerance = 1e-2
    torch.testing.assert_close(fused, stock, rtol=tolerance, atol=0)
    assert not stock_calls and stock[:, 1].min() > 0
    backend = "reference" if dist.get_world_size() == 1 else (patch or {}).get("backend", "shm")
    counts = lambda used: used == backend or DEVICE != "cpu"  # noqa: E731 (there, timing chooses)
    return sum(n for (op, used), n in calls.items() if "matmul" in op and counts(used))


@pytest.mark.parametrize("name", CASES)
def test_same_numbers_as_stock(name):
    ranks, options = CASES[name]
    if OLDEST and options.get("overlap"):
        pytest.skip("0.12's distributed optimizer needs Transformer Engine")
    # At the least: steps × micro-batches × (two Columns + two Rows) of one layer.
    assert min(run_ranks(ranks, compare, **options)) >= 3 * 2 * 4


@on_cpu_only
@on_ranks(2)
def test_every_linear_is_fused_in_both_directions():
    start()
    patch_megatron()
    before = Counter(stats())
    train(build(), steps=1, lengths=(16,))
    calls = Counter(stats()) - before
    columns, rows = 2 * 2 + 1, 2 * 2
    assert (
        calls["all_gather_matmul", "shm"] == calls["matmul_reduce_scatter", "shm"] == columns + rows
    )
    assert calls["all_gather_weight_grad", "shm"] == columns
