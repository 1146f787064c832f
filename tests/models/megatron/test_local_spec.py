"""What the local spec gains: flash attention, packed sequences, MLA and zero-centred norms."""

from unittest import mock

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnBackend, AttnMaskType
from torch.nn import functional

from tp_layers.models import patch_megatron

from megatron_models import DEVICE, OLDEST, build, make_config, start, train
from ranks import on_ranks, run_ranks

FUTURE = torch.ones(2, 1, 6, 6, dtype=torch.bool).triu(1)
DOCUMENTS = FUTURE | (torch.arange(6)[:, None] // 3 != torch.arange(6) // 3)
ATTENTIONS = {  # (the config's options, the mask's type, the mask)
    "causal": ({}, "causal", None),
    "causal mask, grouped queries": ({"num_query_groups": 2}, "causal", FUTURE),
    "reset at each document": ({}, "causal", DOCUMENTS),
    "padding": ({}, "padding", (torch.arange(6) >= torch.tensor([[4], [6]])).view(2, 1, 1, 6)),
    "no mask": ({}, "no_mask", None),
    "layer scaling": ({"apply_query_key_layer_scaling": True}, "causal", None),
    "window": ({"window_size": (2, 0)}, "causal", None),
}


def attention(backend, mask_type="causal", **options):
    config = make_config(attention_backend=AttnBackend[backend], **options)
    return DotProductAttention(config, 3, AttnMaskType[mask_type], "self")


def with_grads(function, *inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)


def spy_on_sdpa():
    name = "scaled_dot_product_attention"
    return mock.patch.object(functional, name, wraps=getattr(functional, name))


@on_ranks(1)
def test_flash_equals_stocks_attention():
    start()
    patch_megatron()
    for name, (options, mask_type, mask) in ATTENTIONS.items():
        if OLDEST and name == "window":
            continue
        heads = 8, *[options.get("num_query_groups", 8)] * 2
        inputs = [torch.randn(6, 2, n, 4, device=DEVICE, requires_grad=True) for n in heads]
        mask, results = mask if mask is None else mask.to(DEVICE), []
        with spy_on_sdpa() as sdpa:
            for backend in ("auto", "flash"):
                layer = attention(backend, mask_type, **options)
                results.append(with_grads(lambda *qkv: layer(*qkv, mask), *inputs))  # noqa: B023
        torch.testing.assert_close(*results, msg=lambda text: f"{name}: {text}")  # noqa: B023
        (call,) = sdpa.call_args_list
        assert call.kwargs["is_causal"] == name.startswith(("causal", "layer")), name


def packed(ends, padded=None):
    ends, padded = (x and torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (ends, padded))
    return PackedSeqParams("thd", ends, ends, padded, padded)


@on_ranks(1)
def test_packed_sequences_equal_each_sequence_alone():
    def alone(*qkv):
        output = qkv[0].new_zeros(12, 32)
        for first, length in ((0, 3), (4, 1), (6, 5)):
            rows = slice(first, first + length)
            output[rows] = layer(*(x[rows, None].contiguous() for x in qkv), None)[:, 0].clone()
        return output

    def together(*qkv, params=None):
        params = params or packed([0, 3, 4, 4, 9], padded=[0, 4, 6, 6, 12])
        return layer(*qkv, None, packed_seq_params=params)

    start()
    patch_megatron()
    layer = attention("auto", num_query_groups=2)
    inputs = [torch.randn(12, n, 4, device=DEVICE, requires_grad=True) for n in (8, 2, 2)]
    torch.testing.assert_close(with_grads(together, *inputs), with_grads(alone, *inputs))
    with pytest.raises(ValueError, match="do not fit a pack of 12 tokens"):
        together(*inputs, params=packed([0, 5, 13]))


@pytest.mark.parametrize("kind", ["llama"] if OLDEST else ["llama", "mla"])
@on_ranks(2)
def test_a_model_reads_a_pack_as_its_documents(kind):
    def logits(tokens, **options):
        positions = torch.arange(tokens.shape[1], device=DEVICE)[None]
        return model(tokens, positions, None, **options)

    start()
    patch_megatron()
    model, tokens = build(kind), torch.arange(16, device=DEVICE)[None]
    params = packed([0, 6, 16])
    params.max_seqlen_q = params.max_seqlen_kv = 10
    wanted = torch.cat([logits(document) for document in tokens.split([6, 10], 1)], 1)
    torch.testing.assert_close(logits(tokens, packed_seq_params=params), wanted)


def train_with_backend(backend, **options):
    with mock.patch.dict("os.environ"), spy_on_sdpa() as sdpa:  # a model sets NVTE_* variables
        history = train(build(attention_backend=AttnBackend[backend], **options))
    assert sdpa.called == (backend == "flash")
    return history


@pytest.mark.parametrize("kind", ["mla", "llama"])
@on_ranks(2)
def test_training_on_flash_equals_stocks_attention(kind):
    start()
    patch_megatron()
    stock, flash = (train_with_backend(backend, kind=kind) for backend in ("auto", "flash"))
    torch.testing.assert_close(flash, stock, rtol=1e-5, atol=0)


def train_latent_attention(sequence_parallel):
    start()
    patch_megatron()
    model = build("mla", use_cpu_initialization=True, sequence_parallel=sequence_parallel)
    return train(model).tolist()


@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_latent_attention_trains_as_the_unsharded_model(sequence_parallel):
    (whole,) = run_ranks(1, train_latent_attention, sequence_parallel=False)
    sharded = run_ranks(2, train_latent_attention, sequence_parallel=sequence_parallel)
    torch.testing.assert_close(sharded, [whole] * 2, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["gpt", "llama"])
@on_ranks(2)
def test_zero_centered_norms_store_gamma_minus_1(kind):
    start()
    patch_megatron()
    plain, centered = build(kind), build(kind, layernorm_zero_centered_gamma=True)
    histories = [train(model, weight_decay=0.0) for model in (centered, plain)]
    torch.testing.assert_close(*histories, rtol=1e-5, atol=0)
    for name, parameter in centered.named_parameters():
        if name.endswith("norm.weight"):
            assert parameter.sequence_parallel and 0 < parameter.abs().max() < 0.1
            torch.testing.assert_close(parameter + 1, plain.get_parameter(name))


@pytest.mark.parametrize(
    "modules",
    [
        pytest.param(["core_attn", "mlp"], marks=pytest.mark.timeout(120)),  # stock's never ends
        ["layernorm"],  # from 0.17, Megatron first compiles an extension for it
    ],
)
@on_ranks(2)
def test_selective_recompute_changes_no_number(modules):
    start()
    patch_megatron()
    recomputing = build(recompute_granularity="selective", recompute_modules=modules)
    torch.testing.assert_close(train(recomputing), train(build()), rtol=1e-6, atol=0)
