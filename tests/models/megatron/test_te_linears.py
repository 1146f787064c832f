"""Transformer Engine's layers in Megatron's wrappers, against unpatched TE and the local spec."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from schedules import force, stretches

from tp_layers.models import patch_megatron, patch_model, unpatch_megatron

import te_on_cpu
from megatron_models import (
    KINDS,
    OLDEST,
    build,
    fused_calls,
    make_config,
    on_cpu_only,
    start,
    token_losses,
    train,
)
from replaced_code import check_replacement_runs
from te_on_cpu import with_te

pytestmark = on_cpu_only

FUSION = {"gradient_accumulation_fusion": True}
ZERO_CENTERED = {"layernorm_zero_centered_gamma": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp"]}
CASES = {
    "LayerNorm": {},
    "RMSNorm, main_grad": {"kind": "llama", **FUSION},
    "zero-centred LayerNorm": {**ZERO_CENTERED, **FUSION},
    "zero-centred RMSNorm, bf16": {"kind": "llama", "dtype": torch.bfloat16, **ZERO_CENTERED},
    "no sequence parallelism": {"sequence_parallel": False, "tied": True, **FUSION},
    "full recompute": {**FULL, "hidden_dropout": 0.2, **FUSION},
    "selective recompute": SELECTIVE,
    "experts": {"kind": "moe"},
}
LOCAL_NAMES = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}
TOKENS = torch.arange(32).view(2, 16)


@pytest.fixture(scope="module", autouse=True)
def pool():
    yield
    te_on_cpu.close_pool()


def build_with_te(kind="gpt", grouped=False, **options):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    experts = (KINDS.get(kind, {}) | options).get("num_moe_experts")
    spec = get_gpt_layer_with_transformer_engine_spec(experts, grouped)
    spec.submodules.self_attention.submodules.core_attention = DotProductAttention  # TE's is CUDA's
    return build(kind, spec=spec, **options)


@torch.no_grad()
def share_weights(local, *with_te):
    """Random ones: a norm that starts as the identity would hide a lost gamma or beta."""
    generator = torch.Generator().manual_seed(0)
    for parameter in local.parameters():
        parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    for model in with_te:
        for name, parameter in model.named_parameters():
            parameter.copy_(local.get_parameter(local_name(name)))


def local_name(name):
    for theirs, ours in LOCAL_NAMES.items():
        name = name.replace(theirs, ours)
    return re.sub(r"(linear_fc.\.[a-z]+)(\d+)$", r"local_experts.\2.\1", name)


def train_from_one_seed(model):
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    return train(model)


def wrapper(name, *sizes, config=None, **options):
    from megatron.core.extensions import transformer_engine

    config = config or make_config(**FUSION)
    side = {"input_is_parallel": True} if "Row" in name else {"gather_output": False}
    options = {"bias": True, "skip_bias_add": False, "is_expert": False, **side, **options}
    kind = getattr(transformer_engine, f"TE{name}ParallelLinear")
    layer = kind(*sizes, config=config, init_method=config.init_method, **options)
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("case", CASES)
@with_te
def test_same_numbers_as_te_and_as_the_local_spec(case):
    start()
    options = CASES[case]
    local, stock, fused = build(**options), build_with_te(**options), build_with_te(**options)
    share_weights(local, stock, fused)
    wanted, keys = [], list(fused.state_dict())
    assert not fused_calls(lambda: wanted.extend(map(train_from_one_seed, (stock, local))))
    patch_megatron()
    got = train_from_one_seed(fused)
    tolerance = 2e-2 if "dtype" in options else 2e-5
    torch.testing.assert_close([got, got], wanted, rtol=tolerance, atol=0)
    calls = fused_calls(lambda: token_losses(fused, TOKENS))
    assert calls == (9 if fused.config.sequence_parallel else 4)  # else only Rows communicate
    assert list(fused.state_dict()) == keys and any("layer_norm_weight" in key for key in keys)


@pytest.mark.parametrize("case", list(CASES)[:6])
@with_te
def test_overlap_across_layers_gives_tes_numbers(case):
    start()
    options = {"hidden_dropout": 0.2, "attention_dropout": 0.2, **CASES[case]}
    local, stock, fused = build(**options), build_with_te(**options), build_with_te(**options)
    share_weights(local, stock, fused)
    wanted = train_from_one_seed(stock)
    force()
    patch_megatron()
    with stretches() as seen:
        got = train_from_one_seed(fused)
    torch.testing.assert_close(got, wanted, rtol=2e-2 if "dtype" in options else 2e-5, atol=0)
    is_recomputed = case == "full recompute"
    assert {*seen} == (
        {"row column row"} if is_recomputed else {"sum column", "row column row column"}
    )


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@with_te
def test_it_saves_no_more_than_te(normalization):
    def saved_bytes(layer):
        parameters, storages = {p.data_ptr() for p in layer.parameters()}, {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = layer(torch.randn(8, 2, layer.in_features).bfloat16().requires_grad_())
        assert output[0].requires_grad
        return sum(size for address, size in storages.items() if address not in parameters)

    start()
    config = make_config(torch.bfloat16, normalization=normalization, **ZERO_CENTERED)
    for name in ("LayerNormColumn", "Column", "Row"):
        layer = wrapper(name, 32, 64, config=config)
        stock = saved_bytes(layer)
        assert patch_model(layer).swapped == [""]
        assert 0 < saved_bytes(layer) <= stock


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("skip_bias_add", [False, True])
@with_te
def test_returned_norm_outputs(skip_bias_add, gathered):
    start()
    layer, results = wrapper("LayerNormColumn", 4, 6, skip_bias_add=skip_bias_add), []
    layer.return_layernorm_output, layer.return_layernorm_output_gathered = True, gathered
    x = torch.randn(3, 2, 4, generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    for switch in (unpatch_megatron, patch_megatron):
        switch()
        layer.zero_grad()
        layer.weight.main_grad.zero_()
        outputs = layer(own := x.clone().requires_grad_())
        leaves = [y for y in torch.utils._pytree.tree_leaves(outputs) if y is not None]
        copies = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
        sum(y.sin().sum() for y in leaves).backward()
        grads = [own.grad, layer.weight.main_grad.clone(), [p.grad for p in layer.parameters()]]
        results.append((copies, grads))
    torch.testing.assert_close(*results)


@with_te
def test_main_grad_adds_up_across_fused_and_stock_calls():
    start()
    layer, x = wrapper("Column", 4, 6), torch.ones(3, 1, 4, requires_grad=True)
    for calls, switch in enumerate((patch_megatron, unpatch_megatron, patch_megatron), 1):
        switch()
        layer(x)[0].sum().backward()
        assert (layer.weight.main_grad == 6 * calls).all() and layer.weight.grad is None
    layer.weight.overwrite_main_grad = True  # as Megatron's FSDP asks
    layer(x)[0].sum().backward()
    assert (layer.weight.main_grad == 6).all()


@with_te
def test_what_we_cannot_do_stays_with_te_layer_by_layer():
    import transformer_engine.pytorch as te
    from transformer_engine.pytorch.module import linear

    from tp_layers.models.megatron.patch import first_run, te_linears

    start()
    config = make_config(tp_comm_overlap=True)
    with mock.patch.object(linear, "is_ub_initialized", lambda: True):
        overlapped = wrapper("Row", 8, 4, config=config, tp_comm_buffer_name="proj")
    delaying = make_config()
    delaying.delay_wgrad_compute = True
    layers = torch.nn.ModuleDict({"plain": wrapper("Column", 4, 6), "fp8": wrapper("Column", 4, 6)})
    layers.update({"overlapped": overlapped, "delayed": wrapper("Column", 4, 6, config=delaying)})

    def forward():
        for name, layer in layers.items():
            state = te.fp8.FP8GlobalStateManager.quantization_state
            with mock.patch.object(state, "fp8_enabled", name == "fp8"):
                layer(torch.ones(2, 1, 4))

    layers.forward = forward
    patch_megatron()
    with (
        mock.patch.object(te.Linear, "forward", autospec=True) as stock,  # those need a GPU
        mock.patch.object(te_linears.STOCK_CODE, "replaced", return_value=None),
        mock.patch.object(first_run, "say_once") as said,
    ):
        assert fused_calls(layers) == 1
    assert [call.args[0] for call in stock.call_args_list] == list(layers.values())[1:]
    assert said.call_count == 1 - torch.distributed.get_rank()
    for call in said.call_args_list:
        assert call.args[0].splitlines()[1:5] == [
            "  fused: plain",
            "  left to stock: fp8: it runs in FP8 or FP4",
            "  left to stock: overlapped: tp_comm_overlap overlaps it already",
            "  left to stock: delayed: delay_wgrad_compute is on",
        ]


@pytest.mark.skipif(OLDEST, reason="0.12's MoELayer is left to stock")
@with_te
def test_experts_equal_the_local_specs():
    """TE's grouped GEMM has no stand-in, so the oracle is stock's SequentialMLP."""
    start(ep=2, expert_tp=1)
    options = {**FUSION, "add_bias_linear": True, "gated_linear_unit": True, "num_moe_experts": 4}
    options |= {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    options |= {"moe_shared_expert_intermediate_size": None, "activation_func_clamp_value": 0.5}
    recomputed = {"recompute_granularity": "selective", "recompute_modules": ["moe_act"]}
    local = build("moe", **options)
    models = [
        build_with_te("moe", grouped, moe_grouped_gemm=grouped, **options, **more)
        for grouped, more in ((False, {}), (True, {}), (True, recomputed))
    ]
    share_weights(local, *models)

    def gradients(model):
        for parameter in model.parameters():
            parameter.main_grad = torch.ones_like(parameter)
        token_losses(model, TOKENS).sum().backward()
        return {
            local_name(name): p.main_grad + (0 if p.grad is None else p.grad)
            for name, p in model.named_parameters()
        }

    wanted = gradients(local)
    for model in models:
        report = patch_model(model)
        if OLDEST:
            assert "needs megatron-core 0.16" in report.left["decoder.layers.0.mlp"]
            continue
        assert "decoder.layers.0.mlp" in report.swapped and not report.left
        torch.testing.assert_close(gradients(model), wanted, rtol=1e-4, atol=1e-4)


@with_te
def test_replaced_code_of_tes_runs():
    from megatron.core.extensions import transformer_engine as wrappers
    from transformer_engine import pytorch as te
    from transformer_engine.pytorch.module import layernorm_linear, linear

    start()
    config = make_config()
    column, row = wrapper("Column", 4, 6, config=config), wrapper("Row", 8, 4, config=config)
    normed = wrapper("LayerNormColumn", 4, 6, config=config)
    for layer, owner, name in (
        (column, linear._Linear, "apply"),  # as ModelOpt does
        (column, linear._Linear, "backward"),
        (column, linear, "general_gemm"),
        (column, wrappers.TELinear, "forward"),
        (column, column, "_get_weight_tensors"),
        (row, te.Linear, "forward"),
        (row, linear, "reduce_scatter_along_first_dim"),
        (normed, layernorm_linear._LayerNormLinear, "forward"),
        (normed, layernorm_linear, "apply_normalization"),
        (normed, te.LayerNormLinear, "prepare_forward"),
    ):
        check_replacement_runs(layer, owner, name)


@with_te
def test_a_context_manager_of_tes_is_recognised():
    """`prepare_forward` is one in TE 1.13 and 2.4."""
    from transformer_engine.pytorch.module.base import TransformerEngineBaseModule as Base

    start()
    layer = wrapper("Column", 4, 6)
    with mock.patch.object(
        Base, "prepare_forward", contextlib.contextmanager(Base.prepare_forward)
    ):
        assert patch_model(layer).left == {}


@with_te
def test_tes_debug_mode_is_left_to_te():
    from transformer_engine.debug.pytorch.debug_state import TEDebugState

    start()
    layer = wrapper("Column", 4, 6)
    with (
        mock.patch.object(TEDebugState, "debug_enabled", True),
        mock.patch.object(type(layer), "is_debug_iter", return_value=False) as asked,
    ):
        assert patch_model(layer).left == {"": "Transformer Engine's debug mode is on"}
        assert fused_calls(lambda: layer(torch.ones(2, 1, 4))) == 0 and asked.called


@pytest.mark.skipif(OLDEST, reason="0.12 has no fused MLP")
@with_te
def test_the_layers_of_tes_fused_mlp_are_reported_as_left():
    from megatron.core.extensions.transformer_engine import TEFusedMLP

    start()
    model = build_with_te()
    model.decoder.layers[0].mlp.__class__ = TEFusedMLP  # its op needs a GPU to run
    report = patch_model(model)
    assert list(report.left) == [f"decoder.layers.0.mlp.linear_fc{n}" for n in (1, 2)]
    assert len(report.swapped) == 7 and all("as one op" in why for why in report.left.values())
