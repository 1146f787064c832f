"""`parallelize` on transformers' decoders, against the unsharded models."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from tp_layers import parallelize

from ranks import on_ranks, slow
from unsharded import CLOSE, batch, decoder, full, same_step, twins

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi": {"qk_layernorm": True, "partial_rotary_factor": 1.0},
    "phi3": {},
    "glm4": {"partial_rotary_factor": 1.0},
    "olmo2": {},
    "cohere": {},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.5},
    "starcoder2": {},
    "gpt_neox": {"rotary_pct": 1.0},
}
LIKE_OTHERS = ("gemma", "gemma2", "glm4", "cohere", "starcoder2", "mistral")


@pytest.mark.parametrize("family", [slow(f) if f in LIKE_OTHERS else f for f in FAMILIES])
@on_ranks(2)
def test_a_family_equals_its_unsharded_model(family):
    for sequence_parallel in (True, False):
        whole, ours = twins(
            decoder(family, **FAMILIES[family]), sequence_parallel=sequence_parallel
        )
        assert [type(m) for m in ours.modules()] == [type(m) for m in whole.modules()]
        assert list(ours.state_dict()) == list(whole.state_dict())
        assert all(isinstance(parameter, DTensor) for parameter in ours.parameters())
        assert ours.get_input_embeddings().weight.placements == (Shard(0),)
        for size, length in ((3, 7), (2, 16)):
            calls = same_step(whole, ours, batch(size, length))
            assert ("matmul_reduce_scatter" in calls) == sequence_parallel
        inputs = batch()["input_ids"]
        with torch.inference_mode():
            got, wanted = (model.eval()(inputs).logits for model in (ours, whole))
        torch.testing.assert_close(got, wanted, **CLOSE)


@on_ranks(1, 3)
def test_sizes_that_do_not_divide_and_a_rank_without_tokens():
    for family in ("llama", "phi3"):
        heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
        whole, ours = twins(decoder(family, **heads))
        for size, length in ((1, 2), (2, 17)):
            inputs = batch(size, length, seed=1)
            same_step(whole, ours, inputs | {"labels": inputs["input_ids"]})


@on_ranks(2)
def test_a_block_makes_megatrons_collectives_and_no_more():
    def calls(layers, **options):
        return same_step(*twins(decoder(num_hidden_layers=layers), **options), batch())

    assert calls(2) - calls(1) == {
        "all_gather_matmul": 4,
        "matmul_reduce_scatter": 4,
        "all_gather_weight_grad": 2,
        "all_reduce": 2,  # the norms' gradients
    }
    without = {"sequence_parallel": False}
    assert calls(2, **without) - calls(1, **without) == {"matmul_all_reduce": 4}


@on_ranks(2)
def test_no_op_of_a_step_computes_on_a_dtensor():
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                seen.add(op)
                return NotImplemented
            return op(*args, **kwargs or {})

    model = parallelize(decoder("qwen3"))
    model(**batch())
    with Recorder():
        model(**batch()).loss.backward()
    assert seen == {torch.ops.aten.detach.default}  # autograd, as it stores a gradient


@on_ranks(2)
def test_the_loss_takes_transformers_options_and_leaves_the_logits_sharded():
    whole, ours = twins(decoder())
    inputs = batch()
    assert ours(**inputs).logits.placements == (Shard(2),)
    mask = torch.ones(2, 7).index_fill(1, torch.tensor([0]), 0)
    same_step(whole, ours, inputs | {"num_items_in_batch": torch.tensor(5), "attention_mask": mask})
    same_step(whole, ours, inputs | {"shift_labels": batch(seed=3)["labels"]})
    got, wanted = (model(**inputs, return_dict=False) for model in (ours, whole))
    torch.testing.assert_close((got[0], full(got[1])), wanted[:2], **CLOSE)
    got, wanted = (model(**inputs, output_hidden_states=True) for model in (ours, whole))
    torch.testing.assert_close(got.hidden_states, wanted.hidden_states, **CLOSE)
    same_step(whole.eval(), ours.eval(), inputs)
    for name in inputs:
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            ours.train()(**inputs | {name: torch.full((2, 7), 37)})
    ours.zero_grad()
    same_step(whole.train(), copy.deepcopy(ours), inputs)


@on_ranks(2)
def test_ranks_start_from_the_first_ones_weights_and_seed():
    whole, ours = decoder(), decoder()
    if dist.get_rank():
        ours.model.norm.weight.data.zero_()
        ours.lm_head.weight.data.zero_()
    torch.manual_seed(dist.get_rank())
    same_step(whole, parallelize(ours), batch())
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(0))
    shard = ours.lm_head.weight.to_local()
    assert shard.untyped_storage().nbytes() <= 19 * 24 * 4


@on_ranks(2)
def test_a_refused_model_stays_whole():
    model = decoder("olmo2")
    plan = {"model.layers.*.self_attn.[qkv]_proj": "colwise", "*.*.*.*.o_proj": "rowwise"}
    with pytest.raises(ValueError, match=r"layers.0.self_attn.q_norm: its weights span all heads"):
        parallelize(model, plan=plan)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert model(**batch()).loss.isfinite()
