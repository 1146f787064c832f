"""Ranks that are given different batches get an error, and never one wrong loss."""

import dataclasses
import types
from collections import UserDict
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tp_layers import parallelize
from tp_layers.dtensor import batches
from tp_layers.kernels import RankMismatchError

from ranks import on_ranks
from unsharded import batch, decoder, same_step, twins, with_lora


def refused(names):
    return pytest.raises(RankMismatchError, match=f"different batches: they differ in {names}\\. ")


@on_ranks(2)
def test_any_difference_is_refused_by_name_and_the_model_goes_on():
    rank, inputs = dist.get_rank(), batch()
    ids = inputs["input_ids"]
    whole, ours = twins(decoder())
    ours.gradient_checkpointing_enable()
    changes = {
        "input_ids": [batch(seed=1)["input_ids"], ids.flip(0), ids.roll(1, 1), ids[:, :5]],
        "labels": [inputs["labels"].index_fill(1, torch.tensor([6]), -100), None],
        "attention_mask": [torch.ones(2, 7).tril(3)],
        "num_items_in_batch": [5, torch.tensor(5.0)],
    }
    for _ in ("on the first call", "later"):
        for name, values in changes.items():
            for value in values:
                with refused(name):
                    ours(**inputs | ({name: value} if rank else {}))
        same_step(whole, ours, dict(reversed(inputs.items())) if rank else inputs)
    with refused("input_ids"):
        ours.model(ids.roll(rank))
    with refused("model.training"):
        ours.train(bool(rank))(**inputs)
    with refused("input_ids"):
        parallelize(with_lora(decoder()))(ids.roll(rank))
    for module in (ours.lm_head, ours.model.layers[0]):
        hooks = [module.register_forward_hook(lambda *_: None) for _ in range(rank)]
        with pytest.raises(RankMismatchError, match=r"different hooks.* on every rank"):
            ours.train()(**inputs)
        for hook in hooks:
            hook.remove()
    torch.manual_seed(rank)
    with refused("input_ids"):  # each rank samples other tokens
        ours.eval().generate(ids[:, 1:], do_sample=True, min_new_tokens=4, max_new_tokens=4)


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    ambiguous: int = 0

    def __getattribute__(self, name):  # as Gemma 4's config does for `head_dim`
        if name == "ambiguous":
            raise RuntimeError("it differs between the layers")
        return super().__getattribute__(name)


class Unpacking(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x, extra=None, kv_cache=None):
        return self.down(self.up(x))


@on_ranks(2, 3)
def test_inputs_in_any_container():
    model = parallelize(Unpacking(), plan={"up": "colwise", "down": "rowwise"})
    is_last, x = dist.get_rank() == dist.get_world_size() - 1, torch.arange(12.0).view(3, 4)
    large = torch.arange(300 * 300.0).view(300, 300)
    for path, pack, usual, other in [
        ("extra.a.1.0", lambda t: {"a": [0, (t,)]}, x, -x),
        ("extra.x", lambda t: UserDict(x=t), x.bfloat16(), x.half()),
        ("extra.x", Record, x > 3, x > 4),
        ("extra.x", lambda t: types.SimpleNamespace(x=t, pid=dist.get_rank()), x, x.T),
        ("extra", lambda t: t, large, large.flip(1)),
        ("extra", lambda t: t, large, -large),
        ("extra", lambda t: t, np.ones(3), np.zeros(3)),
        ("extra.1", lambda t: [1, t], 0.5, 0.25),
        ("extra", lambda t: t, "a\tb\n", "c"),
    ]:
        model(x, pack(usual), kv_cache=torch.tensor(dist.get_rank()))
        with refused(path):
            model(x, pack(other if is_last else usual))


@on_ranks(2)
def test_a_compiled_model_checks_too():
    torch.compiler.reset()
    whole, ours = twins(Unpacking(), plan={"up": "colwise", "down": "rowwise"})
    ours(torch.ones(2, 4))
    ours.compile(fullgraph=True, backend="aot_eager")
    x = torch.arange(12.0).view(3, 4)
    torch.testing.assert_close(ours(x, {"n": 2}), whole(x))
    with refused("x"):
        ours(x + dist.get_rank(), {"n": 2})


@on_ranks(2)
def test_an_accelerators_host_reads_only_what_was_sent_two_calls_before():
    """The event stands in for the device, which here is up to two calls behind its host."""
    events = []

    def to_host(tensor):
        event = mock.Mock(spec=torch.Event)
        event.query.side_effect = lambda: event not in events[-2:]
        events.append(event)
        return tensor, event

    model = parallelize(Unpacking(), plan={"up": "colwise", "down": "rowwise"})
    same, own = torch.ones(3, 4), torch.full((3, 4), float(dist.get_rank()))
    with mock.patch.object(batches, "_to_host", to_host):
        with refused("x"):
            model(own)
        for x in (same, same, same, own, same):
            model(x)
        with pytest.raises(RankMismatchError, match=r"batches 2 calls ago.* differ in x\. "):
            model(same)
    waited = [event.synchronize.called for event in events]
    assert waited == [True, True, False, False, False, False, False]  # until one call has passed


@on_ranks(2)
def test_dropout_needs_one_seed_and_survives_draws_on_one_rank():
    model = parallelize(decoder("gpt_neox", hidden_dropout=0.5))
    model(**batch())
    torch.rand(dist.get_rank())
    model(**batch()).loss.backward()
    grads = [None, None]
    dist.all_gather_object(grads, model.gpt_neox.final_layer_norm.weight.grad.to_local())
    torch.testing.assert_close(*grads)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RankMismatchError, match="different random seeds"):
        model(**batch())
