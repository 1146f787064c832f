"""`parallelize` on transformers' mixtures of experts, against the unsharded models."""

import os
import warnings

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tp_layers import parallelize
from tp_layers.kernels import FallbackWarning

from ranks import on_ranks, slow
from unsharded import CLOSE, batch, decoder, full, grads, same_step, twins, weights, with_lora

COMMON = {"num_experts_per_tok": 2, "intermediate_size": 24, "experts_implementation": "eager"}
QWEN = {"num_experts": 5, "moe_intermediate_size": 24}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [0]},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "olmoe": {"num_experts": 4},
    "glm4_moe": {"n_routed_experts": 8, "moe_intermediate_size": 24, "n_group": 2}
    | {"topk_group": 1, "first_k_dense_replace": 1, "partial_rotary_factor": 1.0},
}


def mixture(family="mixtral", **options):
    return decoder(family, **COMMON | FAMILIES.get(family, {}) | options)


def share_on_this_rank(model):
    parameters = list(model.parameters())
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


@pytest.mark.parametrize(
    "family", [slow(f) if f in ("olmoe", "qwen3_moe") else f for f in FAMILIES]
)
@on_ranks(2)
def test_a_family_equals_its_unsharded_model(family):
    for sequence_parallel in (False, True):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            whole, ours = twins(mixture(family), sequence_parallel=sequence_parallel)
        assert 0.4 < share_on_this_rank(ours) < 0.6
        assert ("expert_dispatch" in same_step(whole, ours, batch(3, 7))) == sequence_parallel
        inputs = batch(2, 9) | {"output_router_logits": True}
        same_step(whole, ours, inputs)
        if family != "glm4_moe":  # which has no balance loss
            torch.testing.assert_close(ours(**inputs).aux_loss, whole(**inputs).aux_loss, **CLOSE)
    os.environ.update(TP_LAYERS_BACKEND="pipeline", TP_LAYERS_SCHEDULE="stretch")
    for _ in range(2):  # the first call of a kind is not pipelined
        same_step(whole, ours, batch(4, 32))
    prompt = batch()["input_ids"][:, 1:]
    texts = [m.eval().generate(prompt, max_new_tokens=4, do_sample=False) for m in (ours, whole)]
    assert torch.equal(*texts)


@on_ranks(3)
def test_a_rank_without_experts_or_tokens():
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
    for sequence_parallel in (True, False):
        whole, ours = twins(mixture(**heads), sequence_parallel=sequence_parallel)
        for size, length in ((1, 2), (2, 17)):
            inputs = batch(size, length, seed=1)
            same_step(whole, ours, inputs | {"labels": inputs["input_ids"]})


@on_ranks(2)
def test_a_block_that_we_do_not_know_gets_all_tokens_and_sharded_experts():
    with pytest.warns(FallbackWarning, match="without sequence parallelism"):
        whole, ours = twins(
            mixture("gpt_oss", num_local_experts=4), plan=EXPERTS_AND_HEAD | ATTENTION
        )
    same_step(whole, ours, batch())  # transposed and interleaved weights, with biases
    assert ours.model.layers[0].mlp.experts.down_proj_bias.to_local().shape[0] == 2


EXPERTS_AND_HEAD = {"model.layers.*.mlp.experts": "ep_dispatch_experts"}
ATTENTION = {
    "model.layers.*.self_attn.q_proj": "colwise_gather_output",
    "model.layers.*.self_attn.o_proj": "rowwise_split_input",
}


@on_ranks(2)
def test_checkpointing_hooks_autocast_and_lora():
    os.environ.update(TP_LAYERS_BACKEND="pipeline", TP_LAYERS_CHUNKS="2")
    whole, ours = twins(mixture("qwen2_moe"))
    for reentrant in (False, True):
        for model in (whole, ours):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        same_step(whole, ours, batch() | {"output_router_logits": not reentrant})

    seen = []
    for model in (whole, ours):
        model.gradient_checkpointing_disable()
        model.model.layers[1].mlp.experts.register_forward_hook(lambda *call: seen.append(call[2]))
    same_step(whole, ours, batch())
    torch.testing.assert_close(seen[1], seen[0], **CLOSE)

    whole, ours = twins(mixture())
    with torch.autocast("cpu", torch.bfloat16):
        losses = [model(**batch()).loss for model in (ours, whole)]
    torch.testing.assert_close(*losses, rtol=2e-2, atol=0)
    losses[0].backward()
    assert all(grad.dtype == torch.float32 for grad in grads(ours).values())
    same_step(*twins(with_lora(mixture(), target_modules=["q_proj", "o_proj"])), batch())


@on_ranks(2)
def test_clipping_saving_and_loading(tmp_path):
    import torch.distributed.checkpoint as dcp

    whole, ours = twins(mixture("qwen3_moe"))
    norms = []
    for model in (whole, ours):
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
        model(**batch()).loss.backward()
        norms.append(full(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
    torch.testing.assert_close(*norms, **CLOSE)
    ours.save_pretrained(tmp_path / "saved")
    loaded = type(whole).from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(weights(loaded), weights(whole), **CLOSE)
    dcp.save(ours.state_dict(), checkpoint_id=tmp_path / "sharded")
    fresh = parallelize(mixture("qwen3_moe"))
    dcp.load(fresh.state_dict(), checkpoint_id=tmp_path / "sharded")
    same_step(whole, fresh, batch())


@on_ranks(4)
def test_with_fsdp_beside_it():
    os.environ.update(TP_LAYERS_BACKEND="pipeline", TP_LAYERS_SCHEDULE="regather")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole, ours = twins(mixture(), mesh["tp"])
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh["dp"])
    batches = [batch(4, 16, seed) for seed in range(2)]
    (sum(whole(**each).loss for each in batches) / 2).backward()
    ours(**batches[mesh["dp"].get_local_rank()]).loss.backward()
    torch.testing.assert_close(grads(ours), grads(whole), **CLOSE)


@on_ranks(2)
def test_lora_on_the_experts_is_refused():
    with pytest.raises(ValueError, match=r"cannot shard .*mlp.*peft adapts a bare parameter"):
        parallelize(with_lora(mixture()))
