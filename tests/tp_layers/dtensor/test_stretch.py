"""Overlap across layers with `parallelize`, against the unsharded model."""

import copy
import logging
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from schedules import deferrals, force, stretches
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

from tp_layers import parallelize
from tp_layers.kernels import log

from architectures import assert_same, step, text, tiny
from ranks import on_ranks
from unsharded import CLOSE, batch, decoder, full, grads, same_step, shaken, twins, with_lora

THROUGH = ["sum column", "row column row column", "row column row gather"]
WITHIN = "row column row"
KNOWN = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "phi3": {},
    "mistral": {"num_attention_heads": 9, "num_key_value_heads": 3},
    "gemma": {"num_key_value_heads": 1},
    "gemma2": {},
    "gemma3_text": {},
    "glm4": {"partial_rotary_factor": 1.0},
    "granite": {"residual_multiplier": 0.5},
}


def later_step(whole, ours, inputs):
    """The stretches of a step after the first, which is checked against the plan."""
    same_step(whole, ours, inputs)
    with stretches() as seen:
        same_step(whole, ours, inputs)
    return seen


@pytest.mark.parametrize("family", KNOWN)
@on_ranks(2)
def test_a_family_is_pipelined_from_its_embedding_to_its_head(family):
    force()
    whole, ours = twins(decoder(family, **KNOWN[family]))
    for size, length in ((3, 7), (1, 16)) if family == "llama" else ((3, 7),):
        seen = later_step(whole, ours, batch(size, length))
        if family == "granite":  # it scales the embedding, so that must be summed first
            assert seen == THROUGH[1:]
        else:
            assert seen == THROUGH


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@on_ranks(2)
def test_without_sequence_parallelism_the_all_reduces_are_pipelined(family):
    force()
    whole, ours = twins(decoder(family, **KNOWN[family]), sequence_parallel=False)
    assert later_step(whole, ours, batch()) == [*THROUGH[:2], WITHIN]


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("cohere", "not pipelined: its MLP does not take"),
        ("olmo2", "takes or returns all features"),
    ],
)
@on_ranks(2)
def test_an_unknown_block_defers_its_weight_gradients_and_says_so(family, reason):
    force()
    log._said.clear()
    with (
        mock.patch.object(logging.getLogger("tp_layers"), "handlers", [mock.Mock(level=0)]),
        deferrals() as deferred,
    ):
        assert later_step(*twins(decoder(family)), batch()) == []
    assert deferred.called
    if dist.get_rank() == 0:
        (said,) = (line for line in log._said if line.startswith("across layers"))
        assert reason in said and "deferred weight gradients, early re-gathers" in said


@on_ranks(3)
def test_three_ranks_with_unequal_shares():
    force()
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}
    assert later_step(*twins(decoder(**heads)), batch(2, 13)) == THROUGH


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing(reentrant):
    force()
    whole, ours = twins(decoder(use_cache=False))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert later_step(whole, ours, batch(2, 16)) == [WITHIN] * 4


@on_ranks(2)
def test_lora_and_frozen_weights():
    force()
    with deferrals() as deferred:
        later_step(*twins(shaken(with_lora(decoder()))), batch(2, 16))
    assert deferred.called
    model = decoder()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("embed", "k_proj", "down")))
    assert later_step(*twins(model), batch(2, 16)) == THROUGH


@pytest.mark.parametrize("parts", ["regather", "stretch"])
@on_ranks(4)
def test_fsdp_gets_every_gradient_before_it_reduces_a_block(parts):
    force(parts)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole, ours = twins(decoder(num_hidden_layers=3), mesh["tp"])
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh["dp"])
    batches = [batch(2, 16, seed) for seed in range(2)]
    for _ in range(3):
        whole.zero_grad()
        ours.zero_grad()
        for inputs in batches:
            (whole(**inputs).loss / 2).backward()
        with stretches() as seen:
            ours(**batches[mesh["dp"].get_local_rank()]).loss.backward()
        torch.testing.assert_close(grads(ours), grads(whole), **CLOSE)
    assert seen == ([WITHIN] * 3 if parts == "stretch" else [])


@on_ranks(2)
def test_hooks_and_hidden_states_see_whole_gradients():
    def gradients(model, **options):
        output = model(**batch(2, 16), **options)
        return torch.autograd.grad(output.loss, (kept or list(output.hidden_states))[:2])

    force()
    models, kept = twins(decoder()), []
    for _ in range(2):
        wanted, got = (gradients(model, output_hidden_states=True) for model in models)
        torch.testing.assert_close(got, wanted, **CLOSE)
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, args, out: kept.extend([*args, out]))
    for _ in range(2):
        wanted, got = (kept.clear() or gradients(model) for model in models)
        torch.testing.assert_close(got, wanted, **CLOSE)


@on_ranks(2)
def test_two_calls_before_one_backward_and_generation():
    force()
    models = twins(decoder())
    for _ in range(2):
        for model in models:
            (model(**batch(2, 16)).loss + model(**batch(3, 5, seed=1)).loss).backward()
        torch.testing.assert_close(*map(grads, models), **CLOSE)
    prompt = batch(2, 16)["input_ids"] % 29 + 1
    for _ in range(2):
        with stretches() as seen:
            wanted, got = (m.eval().generate(prompt, max_new_tokens=3) for m in models)
        assert torch.equal(got, wanted)
    assert seen[:3] == THROUGH


@on_ranks(2)
def test_a_layer_beside_the_blocks_takes_the_embedding_too():
    force()
    whole, ours = twins(tiny("gemma4_text"))  # it projects the embedding for each layer
    for inputs in (text(2, 9), text(3, 7)):
        assert_same(step(ours, inputs), step(whole, inputs))


@on_ranks(2)
def test_one_rank_alone_may_hook_the_embedding():
    force()
    whole, ours = twins(decoder())
    if dist.get_rank() == 0:
        ours.model.embed_tokens.register_forward_hook(lambda *_: None)
    assert later_step(whole, ours, batch(2, 16)) == []


@on_ranks(2)
def test_a_flop_counter_sees_every_gemm():
    ours = parallelize(decoder())
    counts = []
    for parts in ("off", "off", "stretch"):
        force(parts)
        with FlopCounterMode(display=False) as counter:
            ours(**batch(2, 16)).loss.backward()
        counts.append(counter.get_total_flops())
    assert counts[2] == counts[1] > 0


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.head_dim, self.scale = 4, scale
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return y if self.scale is None else y * self.scale


class Block(nn.Module):
    def __init__(self, scale=None, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.LayerNorm(8), nn.LayerNorm(8)
        self.attention = Attention(scale)
        self.dropout = nn.Dropout(dropout)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.first(x)))
        return x + 0.5 * self.dropout(self.down(nn.functional.gelu(self.up(self.second(x)))))


PLAN = dict.fromkeys(["0.*.attention.[qkv]", "0.*.up"], "colwise")
PLAN |= dict.fromkeys(["0.*.attention.out", "0.*.down"], "rowwise")


@pytest.mark.parametrize("scale", [None, 2.0])
@on_ranks(2)
def test_a_users_own_blocks_are_pipelined_if_their_attention_ends_with_its_row(scale):
    force()
    torch.manual_seed(0)
    whole = shaken(nn.Sequential(nn.Sequential(Block(scale), Block(scale))))
    ours = parallelize(copy.deepcopy(whole), plan=PLAN)
    x = torch.randn(2, 9, 8)
    for _ in range(2):
        with stretches() as seen:
            outputs = [model(x) for model in (ours, whole)]
        for output in outputs:
            output.square().mean().backward()
        torch.testing.assert_close(full(outputs[0]), outputs[1], **CLOSE)
        torch.testing.assert_close(grads(ours), grads(whole), **CLOSE)
    assert seen == ([WITHIN] * 2 if scale is None else [])


@pytest.mark.parametrize("sequence_parallel", [True, False])
@on_ranks(2)
def test_dropout_has_the_masks_that_it_has_without_the_schedule(sequence_parallel):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(Block(dropout=0.3), Block(dropout=0.3)))
    ours = parallelize(model, plan=PLAN, sequence_parallel=sequence_parallel)
    x = torch.randn(2, 9, 8)
    results = []
    for parts in ("off", "off", "stretch"):
        force(parts)
        torch.manual_seed(3)
        ours.zero_grad()
        with stretches() as seen:
            output = ours(x)
        output.square().mean().backward()
        results.append((output, grads(ours)))
    assert seen == [WITHIN] * 2
    torch.testing.assert_close(results[2], results[1], **CLOSE)
    assert not torch.allclose(ours.eval()(x), output, atol=0.1)
