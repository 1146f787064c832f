"""What another library changes in Megatron's linear layers runs as in stock, and is reported."""

import functools
import sys
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.tensor_parallel import layers, mappings
from megatron.core.transformer import transformer_block
from torch import nn

from tp_layers.kernels import FallbackWarning
from tp_layers.models import patch_megatron, patch_model, unpatch_megatron
from tp_layers.models.megatron.compat import norms
from tp_layers.models.megatron.patch import first_run
from tp_layers.recipes import run_patched

from megatron_models import (
    OLDEST,
    build,
    fused_calls,
    make_config,
    on_cpu_only,
    start,
    token_losses,
    unrepaired,
)
from ranks import on_ranks
from replaced_code import check_replacement_runs, doubling, output_and_gradient

TOKENS = torch.arange(16).view(2, 8)
MATMUL = "linear_with_grad_accumulation_and_async_allreduce"


def column(**options):
    config = make_config(**options)
    return layers.ColumnParallelLinear(4, 6, config=config, init_method=config.init_method)


def row(**options):
    config = make_config(**options)
    sides = {"bias": True, "input_is_parallel": True, "skip_bias_add": False}
    return layers.RowParallelLinear(8, 4, config=config, init_method=config.init_method, **sides)


@on_ranks(2)
def test_replaced_functions_and_methods_run():
    start()
    function = layers.LinearWithGradAccumulationAndAsyncCommunication
    own = column()
    cases = [
        (column(), function, "forward"),  # as MindSpeed's QAT does
        (column(), function, "backward"),
        (column(), function, "apply"),
        (column(), layers, MATMUL),
        (column().requires_grad_(False), layers, "linear_with_frozen_weight"),
        (column().requires_grad_(False), layers.LinearWithFrozenWeight, "backward"),
        (column(), layers.ColumnParallelLinear, "forward"),
        (own, own, "forward"),
        (row(), layers, "reduce_scatter_to_sequence_parallel_region"),
        (row(), mappings._ReduceScatterToSequenceParallelRegion, "backward"),
        (row(sequence_parallel=False), mappings, "_reduce"),
    ]
    if not OLDEST:
        cases += [(own, own, "_forward_impl"), (row(), layers.RowParallelLinear, "_forward_impl")]
    for case in cases:
        check_replacement_runs(*case)


class Quantized:
    """As ModelOpt's layers, it swaps the matmul function while stock's forward runs."""

    def forward(self, *args, **kwargs):
        stock = getattr(layers, MATMUL)

        @functools.wraps(stock)
        def rounding(input, weight, *args, **kwargs):
            rounded = weight + (weight.round(decimals=1) - weight).detach()
            return stock(input, rounded, *args, **kwargs)

        with mock.patch.object(layers, MATMUL, rounding):
            return super().forward(*args, **kwargs)


def quantize(model):
    for layer in model.decoder.modules():
        if isinstance(layer, layers.ColumnParallelLinear | layers.RowParallelLinear):
            layer.__class__ = type("QuantLinear", (Quantized, type(layer)), {})
    return model


@pytest.mark.filterwarnings("ignore::tp_layers.kernels.FallbackWarning")
@on_ranks(2)
def test_a_quantised_model_keeps_stocks_loss():
    start()
    wanted = token_losses(quantize(build()), TOKENS)
    assert not torch.allclose(wanted, token_losses(build(), TOKENS), atol=1e-2)
    for patch in (lambda model: patch_megatron(), patch_model):
        for steps in ((patch, quantize), (quantize, patch)):
            model = build()
            for step in steps:
                step(model)
            with mock.patch.object(first_run, "say_once") as said:
                torch.testing.assert_close(token_losses(model, TOKENS), wanted)
            calls = fused_calls(functools.partial(token_losses, model, TOKENS))
            assert calls == 1  # the output layer's
            assert said.call_count == 1 - torch.distributed.get_rank()
            for call in said.call_args_list:
                assert "1 layers fused, 8 left" in call.args[0]
                assert "this QuantLinear has a forward of its own" in call.args[0]
            unpatch_megatron()


@on_ranks(2)
def test_unpatching_keeps_a_forward_that_was_wrapped_later():
    start()
    layer = column()
    with mock.patch.object(type(layer), "forward", type(layer).forward):  # to put stock's back
        with doubling(type(layer), "forward"):
            wanted = output_and_gradient(layer)
        patch_megatron()
        doubling(type(layer), "forward").start()
        unpatch_megatron()
        torch.testing.assert_close(output_and_gradient(layer), wanted)
        assert fused_calls(lambda: output_and_gradient(layer)) == 0


@on_ranks(2)
def test_a_tensor_subclass_gets_its_own_matmul():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result.as_subclass(torch.Tensor) if function is torch.matmul else result

    start()
    layer = column()
    x, weight = layer.weight.new_ones(2, 1, 4), layer.weight.detach().as_subclass(Doubling)
    wanted = 2 * layer(x)[0]
    patch_megatron()
    with pytest.warns(FallbackWarning, match="it is given a Doubling"):
        torch.testing.assert_close(layer(x, weight=weight)[0], wanted)


@on_ranks(2)
def test_batch_invariant_mode_is_left_to_stock():
    start()
    layer = column()
    kernels = SimpleNamespace(is_batch_invariant_mode_enabled=lambda: True)  # they need a GPU
    name = "megatron.core.transformer.custom_layers.batch_invariant_kernels"
    for mode in (
        mock.patch.object(layer.config, "batch_invariant_mode", True, create=True),
        mock.patch.dict(sys.modules, {name: kernels}),
    ):
        with mode:
            assert patch_model(layer).left == {"": "batch_invariant_mode is on"}
            assert fused_calls(lambda: output_and_gradient(layer)) == 0
        assert fused_calls(lambda: output_and_gradient(layer))


@pytest.mark.stress
@on_ranks(2)
def test_a_compiled_layer_sees_a_replacement_too():
    start()
    layer = row(sequence_parallel=False)
    function = layers.LinearWithGradAccumulationAndAsyncCommunication
    patch_megatron()
    whole = torch.compile(layer, backend="eager", fullgraph=True)
    assert fused_calls(lambda: output_and_gradient(whole))
    with doubling(function, "backward"):
        compiled = output_and_gradient(torch.compile(layer, backend="eager"))
        unpatch_megatron()
        torch.testing.assert_close(compiled, output_and_gradient(layer))
    torch.compiler.reset()


@on_ranks(2)
def test_mindspeeds_plain_layers_are_reported():
    start()
    model = build()
    plain = type("MindSpeedTELayerNormColumnParallelLinear", (nn.Module,), {})
    model.decoder.layers[0].self_attention.linear_qkv = plain()
    ((name, reason),) = patch_model(model).left.items()
    assert name == "decoder.layers.0.self_attention.linear_qkv" and plain.__name__ in reason


@on_cpu_only
@on_ranks(1)
def test_mindspeed_keeps_its_norm_and_its_softmax():
    class PTNorm:
        def __new__(cls, config, hidden_size, eps=1e-5):
            return SimpleNamespace(zero_centered=config.layernorm_zero_centered_gamma)

    start()
    config = make_config(layernorm_zero_centered_gamma=True)
    assert run_patched._defaults("npu")["masked_softmax_fusion"] is False
    with (
        unrepaired(),
        mock.patch.dict(sys.modules, mindspeed=ModuleType("mindspeed")),
        # It replaces the name in every module that has it.
        mock.patch.object(
            sys.modules[norms.WrappedTorchNorm.__module__], "WrappedTorchNorm", PTNorm
        ),
        mock.patch.object(norms, "WrappedTorchNorm", PTNorm),
        mock.patch.object(transformer_block, "LayerNormImpl", PTNorm),
    ):
        patch_megatron()
        assert PTNorm(config, 4).zero_centered
        assert "masked_softmax_fusion" not in run_patched._defaults("npu")
        unpatch_megatron()
