import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.fusions.fused_layer_norm import FusedLayerNorm
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import transformer_block
from megatron.core.transformer.enums import ModelType
from megatron.core.transformer.module import MegatronModule
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tp_layers
from tp_layers import stats
from tp_layers.kernels import FallbackWarning
from tp_layers.kernels.compute import reduce
from tp_layers.models import patch_megatron, patch_model, unpatch_megatron, unpatch_model
from tp_layers.models.megatron.compat import wgrad

import megatron_models
from megatron_models import (
    DEVICE,
    build,
    make_config,
    needs_checkpoints,
    on_cpu_only,
    start,
    token_losses,
    train,
    unrepaired,
)
from ranks import on_ranks, run_ranks

TOKENS = torch.arange(16).view(2, 8)


def fused_calls(model):
    return megatron_models.fused_calls(lambda: token_losses(model, TOKENS))


def column(**options):
    config = make_config(**options)
    return ColumnParallelLinear(4, 6, config=config, init_method=config.init_method)


@on_ranks(2)
def test_patching_is_idempotent_and_reversible():
    start()
    stock, before = ColumnParallelLinear.forward, build()
    attributes = [dict(vars(p)) for p in before.parameters()]
    patch_megatron()
    patch_megatron()
    after = build()
    assert fused_calls(before) == fused_calls(after) == 9
    assert [vars(p) for p in after.parameters()] == attributes
    unpatch_megatron()
    unpatch_megatron()
    assert ColumnParallelLinear.forward is stock and fused_calls(after) == 0
    assert build("llama").decoder.final_layernorm.weight.sequence_parallel  # the CPU's norm fix

    for undo in (unpatch_model, lambda model: unpatch_megatron()):
        assert patch_model(before) == patch_model(before)
        assert (fused_calls(before), fused_calls(after)) == (9, 0)
        undo(before)
        assert fused_calls(before) == 0


@on_cpu_only
@on_ranks(2)
def test_the_patch_alone_brings_the_norm_fix_and_does_without_apex():
    start()
    with (
        unrepaired(),  # as on an accelerator
        mock.patch.object(transformer_block, "LayerNormImpl", FusedLayerNorm),  # as with apex
    ):
        for _ in range(2):
            with pytest.raises(AssertionError, match="sequence parallel not supported"):
                build("llama")
            with pytest.raises(RuntimeError, match="APEX"):
                column(gradient_accumulation_fusion=True)
            patch_megatron()
            model = build("llama", gradient_accumulation_fusion=True)
            assert train(model, steps=1).isfinite().all()
            unpatch_megatron()


@on_ranks(2)
def test_the_unknown_goes_to_stock_with_one_warning():
    start()
    layer, x = column(), torch.randn(2, 1, 4, device=DEVICE)
    wanted, before = layer(x), stats()
    patch_megatron()
    with (
        pytest.warns(FallbackWarning, match="argument novel"),
        pytest.raises(TypeError, match="novel"),
    ):
        layer(x, novel=1)
    layer.use_inference_optimized_all_gather = True
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.testing.assert_close([layer(x), layer(x)], [wanted] * 2)
    assert [w.category for w in seen].count(FallbackWarning) == 1 and stats() == before


@on_ranks(2)
def test_rarer_options_match_stock():
    start()
    config = make_config(sequence_parallel=False)
    common = {"config": config, "init_method": config.init_method}
    for layer in (
        ColumnParallelLinear(4, 6, disable_grad_reduce=True, gather_output=True, **common),
        RowParallelLinear(4, 6, bias=True, input_is_parallel=False, skip_bias_add=False, **common),
    ):
        x, results = torch.arange(24.0, device=DEVICE).view(3, 2, 4).requires_grad_(), []
        for switch in (unpatch_megatron, patch_megatron):
            switch()
            y = layer(x)[0]
            results.append((y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])))
        torch.testing.assert_close(*results)


@on_cpu_only
@pytest.mark.parametrize("route", ["ours", "apex", "fsdp"])
@on_ranks(2)
def test_accumulation_into_main_grad(route):
    start()
    patch_megatron()
    layer = column(gradient_accumulation_fusion=True, dtype=torch.bfloat16)
    total = layer.weight.main_grad = torch.full((3, 4), 1000.0)  # which bf16 could not add 6 to
    if route == "fsdp":
        vars(layer.weight).update(__fsdp_param__=True, get_main_grad=lambda: total)
    kernel = mock.Mock(side_effect=lambda x, dy, total: total.add_(dy.float().T @ x.float()))
    with (
        mock.patch.object(reduce, "_apex", lambda: SimpleNamespace(wgrad_gemm_accum_fp32=kernel)),
        mock.patch.object(reduce, "_apex_serves", lambda tensor: route == "apex"),
    ):
        layer(torch.ones(3, 1, 4, dtype=torch.bfloat16))[0].sum().backward()
    assert (total == (6 if route == "fsdp" else 1006)).all() and layer.weight.grad is None
    assert kernel.called == (route == "apex")


def test_without_apex_stock_adds_a_gpus_weight_gradient_with_one_gemm():
    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and op.namespace == "aten":
                launched.append(op)
                return kwargs.get("out", args[0])
            return op(*args, **kwargs)

    launched = []
    with FakeTensorMode():
        x, dy = (torch.empty(8, n, dtype=torch.bfloat16, device="cuda") for n in (4, 6))
        total = torch.empty(6, 4, device="cuda")
        with Trace():
            wgrad._accumulate(x, dy, total)
    assert launched == [torch.ops.aten.addmm.dtype_out]


def sharded(model):
    return model.sharded_state_dict(
        metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)}
    )


@needs_checkpoints
@on_ranks(2)
def test_a_checkpoint_written_patched_loads_unpatched_and_back(tmp_path):
    start()
    for writer, reader in ((patch_megatron, unpatch_megatron), (unpatch_megatron, patch_megatron)):
        (folder := tmp_path / writer.__name__).mkdir(exist_ok=True)
        writer()
        train(model := build("llama"), steps=1)
        dist_checkpointing.save(sharded(model), folder)
        wanted = token_losses(model, TOKENS)
        reader()
        twin = build("llama")
        twin.load_state_dict(dist_checkpointing.load(sharded(twin), folder))
        torch.testing.assert_close(token_losses(twin, TOKENS), wanted)


def recurrent_model(sequence_parallel):
    """Megatron's module around nn.LSTM, with our linears after it."""

    class Model(MegatronModule):
        model_type, share_embeddings_and_output_weights = ModelType.encoder_or_decoder, False

        def set_input_tensor(self, tensor):
            pass

        def forward(self, tokens):
            x = (tokens.T[..., None] * torch.arange(5)).sin()
            sharded = self.config.sequence_parallel
            y = self.row(self.column(self.lstm(tp_layers.split_sequence(x) if sharded else x)[0]))
            return (tp_layers.gather_sequence(y) if sharded else y).square()

    model = Model(make_config(sequence_parallel=sequence_parallel))
    torch.manual_seed(0)
    model.lstm = nn.LSTM(5, 7, num_layers=2, proj_size=3)
    model.column = tp_layers.ColumnParallelLinear(3, 5, sequence_parallel=sequence_parallel)
    model.row = tp_layers.RowParallelLinear(5, 2, sequence_parallel=sequence_parallel)
    return model


def train_recurrent(sequence_parallel, folder):
    start()
    model = recurrent_model(sequence_parallel)
    if dist.get_world_size() > 1:
        assert patch_model(model, lstm=True).swapped == ["lstm"]
    history = train(model).tolist()
    if dist.get_world_size() > 1:
        dist_checkpointing.save(sharded(model), folder)
        unpatch_model(model)
    else:  # the stock nn.LSTM reads what two ranks of ours wrote
        loaded = dist_checkpointing.load(sharded(model), folder)
        for name, parameter in model.named_parameters():
            torch.testing.assert_close(loaded[name], parameter, atol=1e-4, rtol=0)
    assert type(model.lstm) is nn.LSTM
    return history


@on_cpu_only
@needs_checkpoints
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_an_lstm_inside_a_megatron_model_trains_as_the_unsharded_one(sequence_parallel, tmp_path):
    ours = run_ranks(2, train_recurrent, sequence_parallel=sequence_parallel, folder=tmp_path)
    (whole,) = run_ranks(1, train_recurrent, sequence_parallel=False, folder=tmp_path)
    torch.testing.assert_close(ours, [whole] * 2, rtol=1e-5, atol=0)


@on_cpu_only
@on_ranks(1)
def test_swapping_lstms_after_ddp_is_refused():
    start()
    train(model := recurrent_model(False), steps=1)
    with pytest.raises(RuntimeError, match="before wrapping"):
        patch_model(model, lstm=True)
