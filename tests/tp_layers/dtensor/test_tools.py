"""PyTorch's and Hugging Face's tools on a model from `parallelize`, against the unsharded model."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tp_layers
from tp_layers import parallelize

from ranks import on_ranks, slow
from unsharded import (
    CLOSE,
    batch,
    config_of,
    decoder,
    grads,
    same_step,
    shaken,
    twins,
    weights,
    with_lora,
)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)


def train(model, optimizer, seeds):
    norms = []
    for seed in seeds:
        model(**batch(seed=seed)).loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.parametrize("form", ["fused", "foreach"])
@on_ranks(2)
def test_clipping_and_adamw(form):
    whole, ours = twins(decoder("qwen3", tie_word_embeddings=True))
    norms = [train(model, adamw(model, **{form: True}), range(3)) for model in (ours, whole)]
    assert min(norms[1]) > 0.5
    torch.testing.assert_close(*norms, **CLOSE)
    torch.testing.assert_close(weights(ours), weights(whole), **CLOSE)


@on_ranks(2)
def test_the_plain_modules_helpers_do_no_harm():
    whole, ours = twins(decoder())
    same_step(whole, ours, batch())
    tp_layers.sum_replicated_grads(ours)
    wanted = nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
    torch.testing.assert_close(tp_layers.clip_grad_norm_(ours.parameters(), 0.5), wanted, **CLOSE)
    torch.testing.assert_close(grads(ours), grads(whole), **CLOSE)


@pytest.mark.parametrize("fused", [False, True])
@on_ranks(2)
def test_an_overflow_in_one_ranks_shard_stops_the_step_on_all(fused):
    whole, ours = twins(decoder())
    for model in (whole, ours):
        replicas_first = sorted(model.parameters(), key=lambda parameter: parameter.dim())
        optimizer = torch.optim.AdamW(replicas_first, lr=0.01, eps=1e-3, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        for seed in range(3):
            scaler.scale(model(**batch(seed=seed)).loss).backward()
            grad = model.lm_head.weight.grad
            if seed == 1 and (model is whole or dist.get_rank() == 1):
                (grad if model is whole else grad.to_local())[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 32
    torch.testing.assert_close(weights(ours), weights(whole), **CLOSE)


@on_ranks(2)
def test_autocast():
    whole, ours = twins(decoder())
    for model in (whole, ours):
        with torch.autocast("cpu"):
            output = model(**batch())
        assert output.logits.dtype == torch.bfloat16
        output.loss.backward()
    torch.testing.assert_close(grads(ours), grads(whole), rtol=0.05, atol=0.01)


@on_ranks(4)
def test_a_checkpoint_resumes_at_another_size_and_under_fsdp(tmp_path):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    whole = decoder("phi3", num_key_value_heads=4, vocab_size=40, intermediate_size=20)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    four, two = parallelize(copy.deepcopy(whole)), parallelize(copy.deepcopy(whole), grid["tp"])
    for module in (*two.model.layers, two):
        fully_shard(module, mesh=grid["dp"])
    train(whole, adamw(whole), range(4))
    train(four, optimizer := adamw(four), range(2))
    dcp.save(state_of(four, optimizer), checkpoint_id=tmp_path)

    state = state_of(two, optimizer := adamw(two))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        two, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(two, optimizer, range(2, 4))
    torch.testing.assert_close(weights(two), weights(whole), **CLOSE)


@on_ranks(4)
def test_fsdp_on_a_2d_mesh(tmp_path):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    options = {"tie_word_embeddings": True, "vocab_size": 40, "intermediate_size": 20}
    whole, ours = twins(decoder("qwen3", **options), grid["tp"])
    ours.gradient_checkpointing_enable()
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=grid["dp"])
    with pytest.raises(tp_layers.kernels.RankMismatchError, match="different batches"):
        parallelize(decoder(), grid["tp"])(**batch(seed=dist.get_rank()))
    for step in range(2):  # the second adds to the first's gradients
        batches = [batch(length=5 + rank, seed=step + rank) for rank in range(2)]
        (sum(whole(**inputs).loss for inputs in batches) / 2).backward()
        ours(**batches[grid["dp"].get_local_rank()]).loss.backward()
    norms = [nn.utils.clip_grad_norm_(model.parameters(), 0.5).item() for model in (ours, whole)]
    torch.testing.assert_close(*norms, **CLOSE)
    torch.testing.assert_close(grads(ours), grads(whole), **CLOSE)
    norms = [[p.grad.norm().item() for p in model.parameters()] for model in (ours, whole)]
    torch.testing.assert_close(*norms, **CLOSE)
    ours.save_pretrained(tmp_path)
    torch.testing.assert_close(weights(type(whole).from_pretrained(tmp_path)), weights(whole))


@pytest.mark.parametrize("family, tied", [("phi3", False), ("llama", True)])
@on_ranks(2)
def test_save_pretrained_and_generate(family, tied, tmp_path):
    whole, ours = twins(decoder(family, tie_word_embeddings=tied).eval())
    ours.save_pretrained(tmp_path)
    loaded = type(whole).from_pretrained(tmp_path)
    torch.testing.assert_close(weights(loaded), weights(whole), rtol=0, atol=0)
    prompt = batch()["input_ids"]
    for options in ({}, {"num_beams": 2}, {"do_sample": True}, {"cache_implementation": "static"}):
        texts = []
        for model in (whole, ours):
            torch.manual_seed(1)
            texts.append(model.generate(prompt, max_new_tokens=5, min_new_tokens=5, **options))
        assert torch.equal(*texts), options


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("whose", ["transformers", "torch"])
@on_ranks(2)
def test_activation_checkpointing_over_calls_of_several_shapes(whose, reentrant):
    whole, ours = twins(decoder(use_cache=False))
    if whose == "transformers":
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    else:
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        ours.model.layers = nn.ModuleList(checkpoint_wrapper(m, kind) for m in ours.model.layers)
    for model in (whole, ours):  # the first two give each rank as many tokens
        sum(model(**batch(*shape)).loss for shape in ((2, 6), (3, 4), (1, 5))).backward()
    torch.testing.assert_close([*grads(ours).values()], [*grads(whole).values()], **CLOSE)


@pytest.mark.parametrize("by_block", [pytest.param(False, marks=pytest.mark.stress), True])
@on_ranks(2)
def test_compile(by_block):
    torch.compiler.reset()
    whole = decoder("phi3" if by_block else "qwen3", use_cache=False, num_hidden_layers=1)
    if by_block:  # torch 2.13 cannot compile a checkpointed sdpa beside any DTensor parameter
        whole.set_attn_implementation("eager")
    whole, ours = twins(whole)
    if by_block:
        ours.gradient_checkpointing_enable()
    eager = same_step(whole, ours, batch(2, 14))
    for module in ours.model.layers if by_block else [ours]:
        module.compile(fullgraph=True, backend="aot_eager")
    assert same_step(whole, ours, batch(2, 14)).keys() == eager.keys()


@pytest.mark.parametrize("family", ["llama", slow("phi3")])
@on_ranks(2)
def test_lora(family, tmp_path):
    import peft

    for sequence_parallel in (False, True):
        whole, ours = twins(shaken(with_lora(decoder(family))), sequence_parallel=sequence_parallel)
        calls = same_step(whole, ours, batch())
        assert ("matmul_reduce_scatter" in calls) == sequence_parallel
    base = type(whole.get_base_model())(whole.config)
    base.load_state_dict(copy.deepcopy(whole).unload().state_dict())
    for model in (whole, ours):
        train(model, adamw(model), range(2))
    ours.save_pretrained(tmp_path, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    torch.testing.assert_close(weights(loaded), weights(whole), **CLOSE)
    whole, ours = whole.merge_and_unload(), ours.merge_and_unload()
    same_step(whole.requires_grad_(), ours.requires_grad_(), batch())


@on_ranks(2)
def test_adapters_that_would_be_wrong_are_refused():
    with pytest.raises(ValueError, match=r"layers.0.self_attn.q_proj: .* only plain LoRA"):
        parallelize(with_lora(decoder(), use_dora=True))
    with pytest.raises(ValueError, match=r"layers.0.self_attn.q_proj: .* only plain LoRA"):
        with_lora(parallelize(decoder()), target_modules=["q_proj"], use_dora=True)(**batch())


@on_ranks(2)
def test_building_on_the_meta_device(tmp_path):
    from transformers import AutoModelForCausalLM

    def on_meta():
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config_of(tie_word_embeddings=True))

    whole, ours = on_meta(), parallelize(on_meta())
    assert all(parameter.is_meta for parameter in ours.parameters())
    for model in (whole, ours):
        model.to_empty(device="cpu")
        model.tie_weights()
        torch.manual_seed(0)
        model.init_weights()
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    held = sum(p.to_local().untyped_storage().nbytes() for p in ours.parameters())
    assert held < 0.55 * sum(p.nbytes for p in whole.parameters())
    torch.testing.assert_close(weights(ours), weights(whole), rtol=0, atol=0)

    shaken(whole).save_pretrained(tmp_path)
    dist.barrier()
    dcp.load(
        dict(ours.named_parameters()), storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path))
    )
    same_step(whole, ours, batch())


@pytest.mark.parametrize("sequence_parallel", [True, False])
@on_ranks(2)
def test_dropout_differs_on_shards_agrees_on_replicas_and_is_replayed(sequence_parallel):
    def alike(mask):
        masks = [None, None]
        dist.all_gather_object(masks, mask)
        return torch.equal(*masks)

    rates = {"embd_pdrop": 0.3, "resid_pdrop": 0.3, "attention_dropout": 0.3}
    whole = shaken(with_lora(decoder("phi3", use_cache=False, **rates), lora_dropout=0.3))
    model = parallelize(whole, sequence_parallel=sequence_parallel)
    block, masks = model.get_base_model().model.layers[1], {}

    def keep(name, module, args, output):
        masks.setdefault(name, []).append(output.detach() == 0)

    keep.__module__ = "tp_layers.tests"  # or the call would keep its activations whole for it
    block.resid_mlp_dropout.register_forward_hook(functools.partial(keep, "tokens"))
    block.mlp.down_proj.lora_dropout.default.register_forward_hook(
        functools.partial(keep, "features")
    )
    results = []
    for checkpointing in (False, True):
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        model.zero_grad()
        loss = model(**batch()).loss + model(**batch()).loss
        loss.backward()
        results.append(grads(model))
        assert alike(loss.detach()) and alike(torch.rand(3))
    torch.testing.assert_close(*results)
    assert alike(masks["tokens"][0]) != sequence_parallel and not alike(masks["features"][0])
    assert not torch.equal(*masks["tokens"][:2])
    replicas = [
        p.grad.to_local()
        for p in model.parameters()
        if p.requires_grad and p.placements[0].is_replicate()
    ]
    assert alike(torch.cat([grad.flatten() for grad in replicas]))
