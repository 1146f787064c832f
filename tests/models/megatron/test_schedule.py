"""Overlap across layers in Megatron, against stock: every gradient, with dropout on."""

import contextlib
import logging
import os
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer
from schedules import deferrals, force, stretches
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tp_layers import stats
from tp_layers.kernels import log
from tp_layers.models import patch_megatron, unpatch_megatron
from tp_layers.models.megatron.compat import repairs

from megatron_models import DEVICE, LENGTH, OLDEST, VOCABULARY, build, start, token_losses
from ranks import on_ranks, run_ranks

DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2}
FUSION = {"gradient_accumulation_fusion": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
WHOLE = "row column row column"
THROUGH = {"sum column", WHOLE}  # from the embedding to the head
WITHIN = {"row column row"}
STAGES = {WHOLE}  # which every stage of a pipeline has
CASES = {  # ranks, options, and the stretches that must have run
    "gpt, .grad": (2, {}, THROUGH),
    "llama, main_grad": (2, {"kind": "llama", **FUSION}, THROUGH),
    "four ranks": (4, {"kind": "llama", **FUSION}, THROUGH),
    "shm": (2, {"backend": "shm", **FUSION}, THROUGH),
    "plain": (2, {"backend": "plain", **FUSION}, THROUGH),
    "no sequence parallelism": (2, {"sequence_parallel": False, **FUSION}, THROUGH),
    "tied": (2, {"tied": True, **FUSION}, THROUGH),
    "tied, .grad": (2, {"tied": True, "kind": "llama"}, THROUGH),
    "bf16": (2, {"dtype": torch.bfloat16, **FUSION}, THROUGH),
    "one sequence, of changing length": (2, {"batch": 1, "lengths": (16, 6, 2, 10)}, THROUGH),
    "keep gathered": (2, {"patch": {"keep_gathered": True}, **FUSION}, THROUGH),
    "int8": (2, {"patch": {"compress": "int8"}, **FUSION}, THROUGH),
    "little memory": (2, {"megabytes": "0.0001", **FUSION}, THROUGH),
    "frozen weights": (2, {"frozen": ("fc1", "proj", "embeddings"), **FUSION}, THROUGH),
    "selective recompute": (2, SELECTIVE, THROUGH),
    "full recompute": (2, FULL | FUSION, WITHIN),
    "some layers recomputed": (2, FULL | {"recompute_method": "block"}, WITHIN),
    "recomputed norms": (2, SELECTIVE | {"recompute_modules": ["layernorm", "mlp"]}, set()),
    "only deferred": (2, {"parts": "wgrad", **FUSION}, set()),
    "deferred, with early re-gathers": (2, {"parts": "regather", "tied": True, **FUSION}, set()),
    "bert": (2, {"kind": "bert"}, WITHIN | {WHOLE}),
    "experts": (2, {"kind": "moe"}, set()),
    "data parallel": (4, {"dp": 2, "tied": True, **FUSION}, THROUGH),
    "pipeline": (4, {"pp": 2, "num_layers": 4, "tied": True, **FUSION}, STAGES),
    "interleaved pipeline": (4, {"pp": 2, "chunks": 2, "num_layers": 8, **FUSION}, STAGES),
}


def train(dp=1, chunks=None, batch=2, lengths=(16, 16), frozen=(), **options):
    """Each step's losses and gradients, on Megatron's own DDP, schedule and optimizer."""
    torch.manual_seed(1)
    if chunks:
        options["virtual_pipeline_model_parallel_size"] = chunks
    models = [build(chunk=c, **DROPOUT, **options) for c in (range(chunks) if chunks else [None])]
    config = models[0].config
    for model in models:
        model.config = config
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in frozen))
    overlaps = dict.fromkeys(
        ("overlap_grad_reduce", "overlap_param_gather", "use_distributed_optimizer"), dp > 1
    )
    layout = DistributedDataParallelConfig(grad_reduce_in_fp32=True, bucket_size=500, **overlaps)
    ddps = [DistributedDataParallel(config, layout, model) for model in models]
    precision = {"bf16": config.bf16, "params_dtype": config.params_dtype}
    # Adam would turn a gradient that is zero but for rounding into a whole step.
    settings = OptimizerConfig(
        lr=1e-2, adam_eps=1e-2, use_distributed_optimizer=dp > 1, **precision
    )
    settings.overlap_param_gather = dp > 1
    optimizer = get_megatron_optimizer(settings, ddps)
    config.finalize_model_grads_func = finalize_model_grads
    config.no_sync_func = ddps[0].no_sync if dp > 1 else None
    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def mean(losses):
        return losses.float().mean(), {"loss": losses.detach().float().mean()}

    def step():
        for ddp in ddps:
            ddp.zero_grad_buffer()
        optimizer.zero_grad()
        data = [torch.randint(VOCABULARY, (batch, n), generator=generator) for n in lengths]
        reports = get_forward_backward_func()(
            forward_step_func=lambda data, model: (token_losses(model, next(data)), mean),
            data_iterator=[iter(data) for _ in ddps] if chunks else iter(data),
            model=ddps if chunks else ddps[0],
            num_microbatches=len(lengths),
            seq_length=LENGTH,
            micro_batch_size=batch,
            forward_only=False,
        )
        grads = [p.main_grad.clone() for m in models for p in m.parameters() if p.requires_grad]
        optimizer.step()
        return [report["loss"] for report in reports], grads

    return [step() for _ in range(2)]


def compare(pp=1, parts="stretch", backend="pipeline", megabytes="", patch=None, **options):
    start(pp, options.get("dp", 1), options.get("chunks"))
    repairs.install("tests")  # stock needs them for sequence parallelism
    stock = train(**options)
    force(parts, backend if DEVICE == "cpu" else "")
    os.environ["TP_LAYERS_SCHEDULE_MB"] = megabytes
    patch_megatron(**patch or {})
    with stretches() as seen, deferrals() as deferred:
        ours = train(**options)
    is_rough = "dtype" in options or "compress" in (patch or {})
    tolerance = {"rtol": 5e-2, "atol": 1e-2} if is_rough else {"rtol": 1e-4, "atol": 2e-6}
    torch.testing.assert_close(ours, stock, **tolerance)
    if backend != "pipeline" or not options:  # a second run has the same bits
        torch.testing.assert_close(train(**options), ours, rtol=0, atol=0)
    if DEVICE == "cpu":
        repairs.remove("tests")
    assert deferred.called
    return set(seen)


@pytest.mark.parametrize("name", CASES)
def test_losses_and_gradients_are_stocks(name):
    ranks, options, wanted = CASES[name]
    if OLDEST and {"dp", "chunks", "recompute_modules"} & {*options}:
        pytest.skip("0.12 needs Transformer Engine or its own globals for this")
    for seen in run_ranks(ranks, compare, **options):
        assert seen >= wanted if wanted is STAGES else seen == wanted


def gradients(model, *batches):
    """After one backward pass for all batches."""
    model.zero_grad()
    sum(token_losses(model, tokens).mean() for tokens in batches).backward()
    return [parameter.grad for parameter in model.parameters()]


def stock_and_ours(run, **options):
    start()
    patch_megatron()  # for the repairs
    model = build(**options)
    unpatch_megatron()
    stock = run(model)
    force(backend="pipeline" if DEVICE == "cpu" else "")
    patch_megatron()
    with stretches() as seen:
        torch.testing.assert_close(run(model), stock, rtol=1e-4, atol=2e-6)
    return seen


TOKENS = torch.arange(32).view(2, 16)


@on_ranks(2)
def test_two_forward_passes_before_one_backward():
    seen = stock_and_ours(lambda model: gradients(model, TOKENS, TOKENS[:1, :8] + 1))
    assert Counter(seen) == {"sum column": 2, WHOLE: 4}


@on_ranks(2)
def test_autograd_grad_gives_what_it_is_asked_for_and_writes_nothing():
    def run(model):
        wanted = [model.decoder.layers[0].mlp.linear_fc1.weight, model.output_layer.weight]
        grads = torch.autograd.grad(token_losses(model, TOKENS).mean(), wanted)
        assert all(parameter.grad is None for parameter in model.parameters())
        return grads

    assert set(stock_and_ours(run)) == THROUGH


@on_ranks(2)
def test_evaluation_is_pipelined_too():
    seen = stock_and_ours(torch.no_grad()(lambda model: token_losses(model.eval(), TOKENS)))
    assert set(seen) == THROUGH


class PackedAttention(nn.Module):
    """Stands in for TE's attention, which alone takes packed sequences, and only on a GPU."""

    def forward(self, query, key, value, mask, packed_seq_params, **_):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        parts = zip(
            *(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True
        )
        attend = nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*part, is_causal=True) for part in parts], 1).transpose(0, 1)


@on_ranks(2)
def test_packed_sequences():
    borders = torch.tensor([0, 3, 12, 16], dtype=torch.int32)
    packed = PackedSeqParams("thd", borders, borders, max_seqlen_q=9, max_seqlen_kv=9)
    tokens = TOKENS[:1].to(DEVICE)

    def run(model):
        model.zero_grad()
        for layer in model.decoder.layers:
            layer.self_attention.core_attention = PackedAttention()
        loss = model(tokens, tokens, None, labels=tokens, packed_seq_params=packed).mean()
        loss.backward()
        return loss, [parameter.grad for parameter in model.parameters()]

    assert set(stock_and_ours(run)) == THROUGH


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("embedding", [WHOLE, WHOLE]),
        ("decoder", [WHOLE, "row column row"]),
        ("decoder.layers.1", ["sum column", "row column row", "row column row"]),
        ("decoder.layers.0.mlp.linear_fc1", [WHOLE]),
        ("decoder.layers.1.input_layernorm", ["sum column", "row column row"]),
        ("decoder.layers.0.self_attention.core_attention", ["sum column", WHOLE, WHOLE]),
        ("output_layer", ["sum column", WHOLE, "row column row"]),
    ],
)
@on_ranks(2)
def test_a_hook_sees_what_it_would_in_stock(name, wanted):
    def run(model):
        outputs = []

        def keep(module, args, output):
            outputs.append(output[0] if isinstance(output, tuple) else output)
            outputs[-1].retain_grad()

        with model.get_submodule(name).register_forward_hook(keep):
            grads = gradients(model, TOKENS)
        return grads, [output.grad for output in outputs]

    assert stock_and_ours(run) == wanted


@pytest.mark.parametrize("watcher", ["a hook", "a FLOP counter"])
@on_ranks(2)
def test_one_rank_alone_may_watch_some_steps(watcher):
    def run(model):
        before = gradients(model, TOKENS)
        watching = contextlib.nullcontext()
        if dist.get_rank() == 0 and watcher == "a hook":
            watching = model.decoder.layers[1].mlp.register_forward_hook(lambda *_: None)
        elif dist.get_rank() == 0:
            watching = FlopCounterMode(display=False)
        with watching:
            during = gradients(model, TOKENS)
        return before, during, gradients(model, TOKENS)

    assert stock_and_ours(run) == ["sum column", WHOLE, WHOLE] * 2


@pytest.mark.parametrize("change", ["a subclass", "a replaced method", "another dataflow"])
@on_ranks(2)
def test_a_layer_that_we_do_not_know_runs_its_own_code(change):
    class Mixing(MLP):
        def forward(self, x, **options):
            return super().forward(x.cumsum(0), **options)

    def halved(layer, *args, **kwargs):
        return forward_mlp(layer, *args, **kwargs) / 2

    forward_mlp = TransformerLayer._forward_mlp

    def run(model):
        for layer in model.decoder.layers:
            if change == "a subclass":
                layer.mlp.__class__ = Mixing
            if change == "another dataflow":
                vars(layer)["cross_attn_bda"] = lambda *_: lambda branch, residual, p: 2 * residual
        replaced = halved if change == "a replaced method" else forward_mlp
        with mock.patch.object(TransformerLayer, "_forward_mlp", replaced):
            return gradients(model, TOKENS)

    assert stock_and_ours(run) == []


@pytest.mark.parametrize("where", ["forward", "backward"])
@on_ranks(2)
def test_a_step_after_an_exception_is_right(where):
    def run(model):
        layer = model.decoder.layers[1]
        failing = mock.Mock(side_effect=KeyboardInterrupt)
        if where == "forward":
            planted = mock.patch.object(layer.mlp, "activation_func", failing)
        else:
            planted = layer.mlp.linear_fc2.weight.register_hook(lambda grad: failing())
        with planted, pytest.raises(KeyboardInterrupt):
            gradients(model, TOKENS + 1)
        return gradients(model, TOKENS)

    assert set(stock_and_ours(run)) == THROUGH


@pytest.mark.parametrize(
    ("setting", "options", "wanted"),
    [
        ("stretch", {}, "decoder.layers.*: pipelined in 4 chunks, with deferred"),
        ("stretch", {"kind": "moe"}, "not pipelined: its MoELayer is no MLP"),
        ("stretch", {"kind": "moe"}, "linear layers: deferred weight gradients, early re-gathers"),
        ("off", {}, "not pipelined: TP_LAYERS_SCHEDULE is off"),
        ("", {}, "not pipelined: there are too few tokens"),
    ],
)
@on_ranks(2)
def test_the_report_says_what_runs_and_why(setting, options, wanted):
    start()
    force(setting, "")
    patch_megatron()
    log._said.clear()
    with mock.patch.object(logging.getLogger("tp_layers"), "handlers", [mock.Mock(level=0)]):
        token_losses(build(**options), TOKENS)
    assert dist.get_rank() or wanted in "".join(log._said)


@on_ranks(2)
def test_every_linear_is_counted_under_its_documented_op():
    start()
    force()
    patch_megatron()
    before = Counter(stats())
    gradients(build(), TOKENS)
    calls = Counter()
    for (op, _), count in (Counter(stats()) - before).items():
        calls[op] += count
    assert calls["all_gather_matmul"] == calls["matmul_reduce_scatter"] == 4 * (2 * 4 + 1)
    assert calls["all_gather_weight_grad"] == 4 * (2 * 2 + 1)
