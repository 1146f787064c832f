"""Plans that a rehearsal infers, against the unsharded models. `make sweep` tries all of them."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tp_layers import analyse, parallelize

from architectures import assert_same, decode, sharded_share, step, text, tiny
from ranks import on_ranks
from unsharded import shaken, with_lora

NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}
# Each one's attention must be divided by heads.
DIVIDED = {
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {}),
    "falcon, one key head": ("falcon", {}),
    "falcon, groups": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon, alibi": ("falcon", {"alibi": True, "multi_query": False, "num_kv_heads": 4}),
    "bloom": ("bloom", {}),
    "gpt_bigcode": ("gpt_bigcode", {}),
    "stablelm": ("stablelm", {}),
    "mpt": ("mpt", {}),
    "sinks": ("gpt_oss", {}),
    "bert": ("bert", {}),
    "latent attention": ("deepseek_v3", {}),
    "latent keys alone": ("deepseek_v2", {"q_lora_rank": None}),
    "llama 4": ("llama4_text", {}),
    "a clamp in place": ("olmo", {"clip_qkv": 0.9}),
    "keys from another layer": ("gemma4_text", {"num_kv_shared_layers": 2}),
    "nine heads": ("llama", NINE_HEADS),
    "a norm's weights for each head": ("cohere", {"use_qk_norm": True}),
}


def compare(whole, batches, generates=True, **options):
    ours = parallelize(copy.deepcopy(whole), **options)
    for inputs in batches:  # the first is audited
        assert_same(step(ours.train(), inputs), step(whole.train(), inputs))
    if generates:
        assert_same(decode(ours), decode(whole))
    return ours


def is_divided(plan):
    return not any(
        getattr(style, "whole_features", False)
        and any(unit and unit in name for unit in plan.lists)
        for name, style in plan.styles.items()
        if not name.endswith("experts") and "per_layer" not in name
    )


@pytest.mark.parametrize("name", DIVIDED)
@on_ranks(2)
def test_an_attention_is_divided_and_exact(name):
    model_type, settings = DIVIDED[name]
    whole = tiny(model_type, **settings)
    plan = analyse(whole)
    assert is_divided(plan), plan
    assert sharded_share(compare(whole, [text(2, 9), text(3, 7)], plan=plan)) > 0.9


@pytest.mark.parametrize("model_type", ["qwen3_next", "bamba", "nemotron_h"])
@on_ranks(2)
def test_a_parent_reads_its_childs_weight(model_type):
    assert sharded_share(compare(tiny(model_type), [text(2, 9), text(3, 7)])) > 0.8


@on_ranks(4)
def test_fewer_key_heads_than_ranks():
    for heads in (NINE_HEADS, {"num_attention_heads": 4, "num_key_value_heads": 2}):
        whole = tiny("qwen3", **heads)
        assert is_divided(analyse(whole))
        compare(whole, [text(2, 9), text(2, 32)])  # the output is dealt out, and then the weight


@pytest.mark.parametrize("name", ["gpt2", "latent attention", "nine heads", "sinks", "bloom"])
@on_ranks(2)
def test_with_lora_checkpointing_and_a_hook(name):
    model_type, settings = DIVIDED[name]
    model = tiny(model_type, **settings)
    model.gradient_checkpointing_enable()
    kinds = "Linear", "Conv1D"
    inside = [n for n, m in model.named_modules() if type(m).__name__ in kinds and "att" in n]
    whole = shaken(with_lora(model, target_modules=inside)).requires_grad_()
    ours = compare(whole, [text(2, 9), text(2, 24)], generates=False)
    for each in (whole, ours):
        layer = each.get_base_model().get_submodule(inside[0])
        layer.register_forward_hook(lambda module, args, output: output.flip(-1))
    assert_same(step(ours, text(2, 9)), step(whole, text(2, 9)))


@on_ranks(2)
def test_t5_hands_each_ranks_position_bias_from_layer_to_layer():
    whole = tiny("t5", "AutoModelForSeq2SeqLM", decoder_start_token_id=0)
    assert is_divided(analyse(whole))
    ours = compare(whole, [text(2, 9), text(3, 7)])
    for model in (whole, ours):
        attention = model.train().encoder.block[1].layer[0].SelfAttention
        attention.v.register_forward_hook(lambda module, args, output: output.flip(-1))
    assert_same(step(ours, text(2, 9)), step(whole, text(2, 9)))


@on_ranks(2)
def test_vit_and_gemma_3_with_images():
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    vit = tiny("vit", "AutoModelForImageClassification")
    assert is_divided(analyse(vit))
    compare(vit, [{"pixel_values": pixels, "labels": torch.tensor([0, 1])}] * 2, generates=False)

    gemma = tiny("gemma3", mm_tokens_per_image=4)
    inputs = text(2, 9)
    inputs["input_ids"][:, 1:5] = gemma.config.image_token_id
    inputs["token_type_ids"] = (inputs["input_ids"] == gemma.config.image_token_id).long()
    compare(gemma, [inputs | {"pixel_values": pixels}] * 2, generates=False)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama4_text", "minicpm5_moe"])
@on_ranks(2)
def test_transformers_own_plan_as_a_users(model_type):
    whole = tiny(model_type)
    plan = {key: style for key, style in whole.tp_plan.items() if _matches(whole, key)}
    plan["model.embed_tokens"] = "replicate"
    ours = compare(whole, [text(2, 9)], plan=plan)
    assert ours.model.embed_tokens.weight.placements[0].is_replicate()
    assert ours.model.layers[0].self_attn.o_proj.weight.placements[0].is_shard(1)


def _matches(model, pattern):
    from tp_layers.dtensor.plan import matching

    return matching([*dict(model.named_modules()), *dict(model.named_parameters())], pattern)


def sloped(module, query, key, value, attention_mask, **options):
    slopes = torch.arange(1, 1 + query.shape[1]).view(-1, 1, 1)
    output = nn.functional.scaled_dot_product_attention(query * slopes, key, value, is_causal=True)
    return output.transpose(1, 2), None


@pytest.mark.parametrize("is_set_before", [True, False])
@on_ranks(2)
def test_an_attention_function_that_counts_its_heads_gets_all(is_set_before):
    import transformers

    transformers.AttentionInterface.register("sloped", sloped)
    whole = tiny("gpt2")
    ours = copy.deepcopy(whole)
    whole.set_attn_implementation("sloped")
    if is_set_before:
        ours.set_attn_implementation("sloped")
        assert "it computes other values" in str(analyse(ours))
    parallelize(ours).set_attn_implementation("sloped")
    assert_same(step(ours, text(2, 9)), step(whole, text(2, 9)))


@on_ranks(2)
def test_a_path_that_only_training_takes_is_rehearsed():
    whole = tiny("gpt2")

    class Leaky(type(whole.transformer.h[0].mlp)):
        def forward(self, x):
            hidden = self.c_fc(x)
            gate = x.mean(-1, keepdim=True)  # its gradient would be one rank's part
            return self.c_proj(hidden * gate if self.training else hidden)

    for block in whole.transformer.h:
        block.mlp.__class__ = Leaky
    assert "with code that is not divided" in str(analyse(whole))
    compare(whole, [text(2, 9)])


def test_analysing_changes_nothing_and_needs_neither_weights_nor_ranks():
    import transformers

    model = tiny("gpt2", resid_pdrop=0.1)
    calls = []
    model.transformer.h[0].register_forward_hook(lambda *_: calls.append(1))
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), model.config.to_dict()
    attributes = [dict(vars(module)) for module in model.modules()]
    plan = analyse(model, 4)
    torch.testing.assert_close(
        (model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0
    )
    assert model.config.to_dict() == before[2] and not calls
    assert attributes == [vars(module) for module in model.modules()]
    with torch.device("meta"), torch.inference_mode():
        assert str(analyse(transformers.GPT2LMHeadModel(model.config), 4)) == str(plan)
    lines = [line.split(None, 2) for line in str(plan).splitlines()]
    assert ["transformer.h.*.attn.c_attn", "packed_colwise"] in lines
    assert ["transformer.h.*.ln_1", "replicate", "it has only vectors"] in lines


@on_ranks(2)
def test_a_plan_says_what_a_rank_holds_and_fits_one_model_and_mesh():
    model = tiny("llama", **NINE_HEADS, vocab_size=97)
    plan = analyse(model)
    with pytest.raises(ValueError, match="the plan is for 4 ranks, and the mesh has 2"):
        parallelize(model, plan=analyse(model, 4))
    with pytest.raises(
        ValueError, match="the plan is for a LlamaForCausalLM with other parameters"
    ):
        parallelize(tiny("llama"), plan=plan)
    parameters = list(parallelize(model, plan=plan).parameters())
    assert all(isinstance(parameter, DTensor) for parameter in parameters)
    held = sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)
    assert held == plan.share if torch.distributed.get_rank() == 0 else held < plan.share
    assert f"a rank holds {plan.share:.1%}" in str(plan)
