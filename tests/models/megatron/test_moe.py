"""The patched MoELayer against stock's dispatchers: the loss and every gradient."""

import os
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.moe import experts
from megatron.core.transformer.spec_utils import ModuleSpec

from tp_layers import stats
from tp_layers.kernels import FallbackWarning
from tp_layers.models import patch_megatron, patch_model, unpatch_megatron, unpatch_model

from megatron_models import DEVICE, OLDEST, build, on_cpu_only, start, token_losses, train
from ranks import on_ranks, run_ranks

pytestmark = pytest.mark.skipif(OLDEST, reason="0.12's MoELayer is left to stock")

SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
NO_SHARED = {"moe_shared_expert_intermediate_size": None}
TOP_1 = {"moe_router_topk": 1, "moe_router_pre_softmax": True}
FUSION = {"gradient_accumulation_fusion": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["moe"]}
SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
CASES = {
    "top-1": TOP_1 | ALLGATHER,
    "top-1, weighing the input": TOP_1 | NO_SHARED | {"moe_apply_probs_on_input": True},
    "top-2, biases": NO_SHARED | {"add_bias_linear": True},
    "top-3, clamped": SWIGLU | {"moe_router_topk": 3, "activation_func_clamp_value": 0.3},
    "sigmoid with a bias": SIGMOID | ALLGATHER | {"moe_router_dtype": "fp64"},
    "a capacity limit": {"moe_expert_capacity_factor": 0.6},
    "padded to the limit": {
        "moe_expert_capacity_factor": 1.2,
        "moe_pad_expert_input_to_capacity": True,
    },
    "idle experts": NO_SHARED | {"num_moe_experts": 64},
    "full recompute": FULL | {"hidden_dropout": 0.2},
    "selective recompute": SELECTIVE | SWIGLU | {"glu_linear_offset": 1.0},
}
TOKENS = torch.randint(64, (4, 16), generator=torch.Generator().manual_seed(0))


def mixture(**options):
    layout = {
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": parallel_state.get_expert_tensor_parallel_world_size(),
    }
    model = build("moe", **layout, **{"num_moe_experts": 4, "moe_aux_loss_coeff": 0.1} | options)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("bias") and tensor is not None:
            tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator).to(tensor)
    return model


def expert_calls(run):
    before = Counter(stats())
    result = run()
    return result, sum(n for (op, _), n in (Counter(stats()) - before).items() if "dispatch" in op)


def one_pass(model):
    losses = token_losses(model, TOKENS)
    losses.mean().backward()
    return losses.detach(), {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_the_loss_and_every_gradient_equal_stocks(name):
    start(ep=2, expert_tp=1)
    wanted = one_pass(mixture(**CASES[name]))
    for options in ({}, {"backend": "pipeline", "chunks": 2}):
        patch_megatron(**options)
        got, calls = expert_calls(lambda: one_pass(mixture(**CASES[name])))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
        assert calls >= 2 * 2


def compare_training(dp, ep, expert_tp, schedule=None, **options):
    start(dp=dp, ep=ep, expert_tp=expert_tp)

    def run():
        model = mixture(**SWIGLU | FUSION | options)
        numbers = train(model, overlap=dp > 1, lengths=(16, 8))
        return numbers, [parameter.detach() for parameter in model.parameters()]

    wanted = run()
    patch_megatron(backend="pipeline" if DEVICE == "cpu" else None, chunks=2)
    with mock.patch.dict("os.environ", {"TP_LAYERS_SCHEDULE": schedule} if schedule else {}):
        got, calls = expert_calls(run)
    tolerance = 3e-2 if "dtype" in options else 1e-5
    torch.testing.assert_close(got[0], wanted[0], rtol=tolerance, atol=0)
    if "dtype" not in options:
        torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=1e-3)
    assert calls


@pytest.mark.parametrize(
    "ranks, dp, ep, expert_tp, options",
    [
        (2, 1, 2, 1, {"schedule": "stretch", "num_moe_experts": 32}),
        (2, 1, 2, 1, {"dtype": torch.bfloat16, "moe_router_dtype": "fp32"}),
        (2, 2, 2, 1, {}),
        (4, 2, 2, 1, {"schedule": "regather", "num_moe_experts": 16}),
        (4, 2, 2, 2, ALLGATHER),
    ],
)
def test_training_with_megatrons_ddp_and_optimizers(ranks, dp, ep, expert_tp, options):
    run_ranks(ranks, compare_training, dp=dp, ep=ep, expert_tp=expert_tp, **options)


@on_cpu_only
@on_ranks(4)
def test_replicas_with_other_schedules_reduce_the_same_buckets():
    """Only the second pair of ranks has enough tokens for chunks."""

    def gradients():
        model = mixture(**NO_SHARED | FUSION)
        layout = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=4000)
        ddp = DistributedDataParallel(model.config, layout, model)
        for _ in range(2):  # the first step overlaps nothing
            ddp.zero_grad_buffer()
            tokens = TOKENS.roll(dist.get_rank()).repeat(1 + dist.get_rank() // 2 * 9, 1)
            token_losses(ddp, tokens).mean().backward()
            started = [group.grad_reduce_handle for group in ddp.expert_parallel_bucket_groups]
            ddp.finish_grad_sync()
        assert len(started) > 3 and all(started)
        return [parameter.main_grad for parameter in model.parameters()]

    os.environ["TP_LAYERS_SHM_DIR"] = "/missing"
    start(dp=4, ep=2, expert_tp=1)
    wanted = gradients()
    patch_megatron()
    torch.testing.assert_close(gradients(), wanted, rtol=1e-4, atol=1e-6)


@on_cpu_only
@pytest.mark.skipif(not hasattr(experts, "GroupedMLP"), reason="this release has no GroupedMLP")
@on_ranks(2)
def test_the_legacy_grouped_experts():
    def gmm(x, stack, counts, trans_b):  # the package grouped_gemm needs CUDA
        return torch.cat(
            [rows @ w for rows, w in zip(x.split(counts.tolist()), stack, strict=True)]
        )

    def run():
        spec = get_gpt_layer_local_spec(4)
        spec.submodules.mlp.submodules.experts = ModuleSpec(module=experts.GroupedMLP)
        model = mixture(spec=spec, **SWIGLU)
        model.config.bf16 = True  # which it asserts, for that package's sake
        return one_pass(model)

    start(ep=2, expert_tp=1)
    package = SimpleNamespace(assert_grouped_gemm_is_available=bool, ops=SimpleNamespace(gmm=gmm))
    with mock.patch.object(experts, "gg", package):
        wanted = run()
        patch_megatron(backend="pipeline")
        got, calls = expert_calls(run)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
    assert calls


@on_ranks(2)
def test_a_hook_on_one_ranks_expert_leaves_that_layer_to_stock_on_all():
    start(ep=2, expert_tp=1)
    seen = []

    def run():
        model = mixture()
        if dist.get_rank():
            expert = model.decoder.layers[0].mlp.experts.local_experts[0]
            expert.linear_fc1.register_forward_hook(lambda _, x, y: seen.append(x[0].shape))
        return one_pass(model)

    wanted = run()
    patch_megatron()
    with pytest.warns(FallbackWarning, match="runs stock's dispatcher: .* hook"):
        got, calls = expert_calls(run)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
    assert calls == 2 and seen[:1] == seen[1:] and len(seen) == 2 * dist.get_rank()


@on_ranks(2)
def test_the_report_names_what_is_left_and_unpatching_restores_it():
    start(ep=2, expert_tp=1)
    model = mixture()
    layers = [layer.mlp for layer in model.decoder.layers]
    layers[1].experts.__class__ = type("MyExperts", (type(layers[1].experts),), {})
    report = patch_model(model)
    assert report.left == {"decoder.layers.1.mlp": "its experts are a MyExperts"}
    assert "decoder.layers.0.mlp" in report.swapped
    assert {name.split(".")[2] for name in report.not_overlapped} == {"1"}
    with pytest.warns(FallbackWarning, match="MyExperts"):
        assert expert_calls(lambda: one_pass(model))[1] == 2
    model.config.moe_shared_expert_overlap = True
    assert "moe_shared_expert_overlap is on" in patch_model(model).left["decoder.layers.0.mlp"]
    model.config.moe_shared_expert_overlap = False
    unpatch_model(model)
    patch_megatron()
    unpatch_megatron()
    assert expert_calls(lambda: one_pass(model))[1] == 0
