"""`parallelize` with a user's plan, and the styles in torch's `parallelize_module`."""

import copy
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from tp_layers import FusedColwiseParallel, FusedRowwiseParallel, parallelize, stats

from ranks import on_ranks
from unsharded import full, grads, shaken, twins, weights


class Attention(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(12, 12, bias) for bias in (True, False, True))
        self.wo, self.quirk = nn.Linear(12, 12), quirk

    def forward(self, x):
        sizes = (*x.shape[:2], *((3, -1) if self.quirk == "fixed heads" else (-1, 2)))
        q, k, v = (w(x).view(sizes).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y = self.wo(mixed.transpose(1, 2).flatten(2))
        return y + x.tanh() if self.quirk == "reads its input" else y


class Mlp(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.up, self.down, self.quirk = nn.Linear(12, 14), nn.Linear(7, 12), quirk
        self.scale = nn.Parameter(torch.ones(())) if quirk == "shared scale" else None

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        gate = gate.softmax(-1) if self.quirk == "mixes features" else F.silu(gate)
        gate = gate * gate.shape[-1] ** -0.5 if self.quirk == "counts features" else gate
        return self.down(gate * up if self.scale is None else gate * up * self.scale)


class Block(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.norm1, self.norm2, self.quirk = nn.LayerNorm(12), nn.RMSNorm(12), quirk
        self.attention, self.mlp = Attention(quirk), Mlp(quirk)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        x = x + x.roll(1, 1) if self.quirk == "mixes tokens" else x
        x = x / x.size(1) if self.quirk == "counts tokens" else x
        return x + self.mlp(self.norm2(x))


class Model(nn.Module):
    def __init__(self, quirk=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm, self.head = (
            nn.Embedding(11, 12, 7),
            nn.LayerNorm(12),
            nn.Linear(12, 11),
        )
        self.blocks = nn.ModuleList(Block(quirk) for _ in range(2))
        self.head.weight = self.table.weight
        shaken(self.double())

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


PLAN = {
    "head": "colwise_gather_output",
    "blocks.*.attention.w[qk]": FusedColwiseParallel(),
    "blocks.*.attention.wv": ColwiseParallel(),
    "blocks.*.attention.wo": FusedRowwiseParallel(),
    "blocks.*.mlp.up": FusedColwiseParallel(blocks=2),
    "blocks.*.mlp.down": "rowwise",
}


def tokens(length=7):
    return torch.arange(3 * length).view(3, length) * 5 % 11


def agree(whole, ours, *inputs, pick=lambda output: output):
    results = []
    for model in (whole, ours):
        model.zero_grad()
        output = pick(model(*inputs))
        output.sin().sum().backward()
        results.append((output, grads(model)))
    torch.testing.assert_close(results[1], results[0])


@on_ranks(2, 3)
def test_a_users_plan():
    whole, ours = twins(Model(), plan=PLAN)
    assert ours.table.weight is ours.head.weight and ours.table.weight.placements == (Shard(0),)
    for length in (7, 2, 1):
        before = stats()
        agree(whole, ours, tokens(length))
        scatters = any("scatter" in key[0] and n != before.get(key) for key, n in stats().items())
        assert scatters == (length > 1)
    for model in (whole, ours):
        model.blocks[0].attention.wk.requires_grad_(False)
        torch.manual_seed(0)
        model.blocks[0].mlp.up.reset_parameters()
    agree(whole, ours, tokens())


@on_ranks(2)
def test_compress_reaches_the_layers_and_leaves_the_plans_styles_alone():
    os.environ["TP_LAYERS_BACKEND"] = "pipeline"
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 64)), torch.randn(5, 64)
    named = {"0": "colwise", "1": "rowwise"}
    styled = {
        "0": FusedColwiseParallel(compress="int8"),
        "1": FusedRowwiseParallel(compress="int8"),
    }
    for plan, compress, rounds in (
        (named, "int8", True),
        (styled, None, True),
        (named, None, False),
    ):
        results = []
        for model in twins(whole, plan=plan, compress=compress):
            output = model(x.requires_grad_())
            results.append((output, *torch.autograd.grad(output.sum(), x)))
        for wanted, got in zip(*results, strict=True):
            error = (got - wanted).norm() / wanted.norm()
            assert 1e-3 < error < 2e-2 if rounds else error < 1e-5
    with pytest.raises(ValueError, match="compress must be"):
        parallelize(whole, plan=named, compress=True)


@on_ranks(2)
def test_compiling_before_the_first_call_warns():
    torch.compiler.reset()
    whole = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)).double()
    whole, ours = twins(whole, plan={"0": "colwise", "1": "rowwise"})
    with pytest.warns(UserWarning, match="call the model once before compiling"):
        ours.compile(fullgraph=True, backend="eager")
        agree(whole, ours, torch.ones(3, 4).double())


@on_ranks(2)
def test_blocks_that_hold_their_linears_and_modules_outside_the_plan():
    def mlp():
        return nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4))

    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0)
    model = nn.Sequential(nn.Sequential(mlp(), mlp()), encoder, nn.GRU(4, 3)).double()
    plan = {"0.*.1": "colwise", "0.*.3": "rowwise", "1.linear1": "colwise", "1.linear2": "rowwise"}
    x = torch.randn(5, 3, 4, dtype=torch.float64)
    whole, ours = twins(shaken(model), plan=plan)
    agree(whole, ours, x, pick=lambda output: output[0])
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(x), whole.eval()(x))


@pytest.mark.parametrize(
    "quirk, change, message, sound_without",
    [
        ("mixes tokens", {}, "blocks.0: `roll` may mix tokens", True),
        ("reads its input", {}, "blocks.0.attention: `tanh` reads values", True),
        ("mixes features", {}, "blocks.0.mlp: `softmax` may mix features", False),
        ("counts tokens", {}, "blocks.0: `div` computes with the size", True),
        ("counts features", {}, "blocks.0.mlp: `pow` computes with the size", False),
        ("fixed heads", {}, "blocks.0.attention: `view` must give -1", False),
        ("shared scale", {}, "blocks.0.mlp: `mul` needs the whole gradient", False),
        (None, {"blocks.*.mlp.up": "colwise"}, "blocks.0.mlp: `chunk` cuts a fused", False),
        (None, {"head": "colwise"}, "head: the model returns its result", False),
        (None, {"blocks.*.mlp.up": "colwise_gather_output"}, "blocks.0.mlp.down: it got 7", False),
    ],
)
@on_ranks(2)
def test_code_that_is_wrong_on_shards_is_refused_by_name(quirk, change, message, sound_without):
    model = parallelize(Model(quirk), plan=PLAN | change)
    for _ in range(2):
        with pytest.raises(ValueError, match=f"cannot shard {message}"):
            model(tokens())
    whole, ours = twins(Model(quirk), plan=PLAN | change, sequence_parallel=False)
    if sound_without:
        agree(whole, ours, tokens())
    else:
        with pytest.raises(ValueError, match=f"cannot shard {message}"):
            ours(tokens())


def alibi(slopes):
    distance = torch.arange(7.0)[:, None] - torch.arange(7.0)
    return -(2 ** -slopes.double())[:, None, None] * distance.abs()


def on_heads(self, q, k, v):
    """q, k and v are [batch, heads, length, 2], with 6 heads in all."""
    batch, heads, length, _ = q.shape
    first = dist.get_rank() * heads if heads < 6 else 0
    scores = q @ k.mT
    match self.quirk:
        case "arange":
            scores = scores + alibi(torch.arange(1, heads + 1))
        case "list":
            bias = alibi(torch.tensor([float(n) for n in range(heads)]))
            return F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
        case "merged with the batch":
            bias = alibi(torch.tensor([*range(heads)] * batch))
            scores = torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT).view_as(scores)
        case "einsum":
            scores = torch.einsum("bhqk,h->bhqk", scores, torch.tensor([*range(heads)]).double())
        case "scale":
            scores = scores / math.sqrt(q.size(1) * 2)
        case "mean":
            scores = scores - scores.permute(0, 2, 3, 1).mean(-1)[:, None]
        case "half":
            v = torch.cat([v[:, : heads // 2 + 1], v[:, heads // 2 + 1 :].roll(1, 2)], 1)
        case "kept":
            self.scores = scores
        case "sound":
            mask = torch.ones(batch, 1, length, length).cumsum(0).repeat(1, heads, 1, 1)
            scores = scores * mask * (heads // k.shape[1]) / math.sqrt(q.shape[-1])
            scores = scores + alibi(torch.arange(6.0)[first : first + heads])
            scores = scores.reshape(batch * heads, length, -1).view(batch, heads, length, -1)
    return scores.softmax(-1) @ v


class HeadCounter(Attention):
    def forward(self, x):
        q, k, v = (w(x).view(3, 7, -1, 2).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        return self.wo(on_heads(self, q, k, v).transpose(1, 2).flatten(2))


@on_ranks(2)
def test_attention_that_counts_or_mixes_its_heads_is_refused_and_the_cure_works():
    torch.manual_seed(0)
    x = torch.randn(3, 7, 12).double()
    plan = {"w[qkv]": "colwise", "wo": "rowwise"}
    cure = {"w[qkv]": "colwise_gather_output", "wo": "rowwise_split_input"}
    for quirk, message in {
        "arange": "`arange` computes with the size",
        "list": "`scaled_dot_product_attention` takes the same values on every rank",
        "merged with the batch": "`baddbmm` takes the same values on every rank",
        "einsum": "`einsum` takes the same values on every rank",
        "scale": "`float` computes with the size",
        "mean": "`mean` mixes heads",
        "half": "`getitem` picks some of the heads",
        "kept": "it keeps `scores`",
    }.items():
        with pytest.raises(ValueError, match=f"{message}.* with 'colwise_gather_output' before"):
            parallelize(HeadCounter(quirk).double(), plan=plan)(x)
        agree(*twins(HeadCounter(quirk).double(), plan=cure), x)
    agree(*twins(HeadCounter("sound").double(), plan=plan), x)


@on_ranks(2)
def test_bad_plans_change_nothing():
    model = Model()
    nn.utils.parametrizations.weight_norm(model.blocks[1].mlp.down)
    for plan, message in [
        (None, "Model: it has no `tp_plan`"),
        ({"block.*.mlp.up": "colwise"}, "'block.*.mlp.up' matches no module"),
        ({"norm": "colwise"}, "norm: it is a LayerNorm"),
        ({"head.weight": "colwise"}, "head.weight: the plan shards a bare parameter of a layer"),
        ({"norm.weight": "all_reduce"}, "norm.weight: a bare parameter's style must be"),
        ({"head": "grouped_gemm"}, "head: its style is 'grouped_gemm'"),
        ({"head": FusedColwiseParallel(blocks=2)}, "head: blocks=2 do not make up its 11"),
        ({"head": FusedColwiseParallel(input_layouts=Shard(1))}, "head: `parallelize` lays out"),
        ({"head": "rowwise_split_input"}, "head.weight: it is tied to table.weight"),
        (PLAN, "blocks.1.mlp.down: its weight is computed"),
    ]:
        with pytest.raises(ValueError, match=message.replace("*", r"\*")):
            parallelize(model, plan=plan)
    with pytest.raises(ValueError, match="1-D DeviceMesh"):
        parallelize(model, init_device_mesh("cpu", (1, 2)), PLAN)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    with pytest.raises(ValueError, match="table: it is sharded already"):
        parallelize(parallelize(Model(), plan=PLAN), plan=PLAN)


@on_ranks(2, 3)
def test_an_lstm_stays_an_nn_lstm_in_its_gate_order():
    torch.manual_seed(0)
    lstm = nn.LSTM(3, 7, 2, batch_first=True, bidirectional=True, proj_size=4, dtype=torch.float64)
    whole, ours = twins(lstm)
    assert isinstance(ours, nn.LSTM) and ours.weight_hh_l0.placements == (Shard(0),)
    x, state = (
        torch.randn(2, 5, 3).double(),
        (torch.randn(4, 2, 4).double(), torch.randn(4, 2, 7).double()),
    )
    for model in (whole, ours):
        torch.manual_seed(1)
        model.reset_parameters()
    torch.testing.assert_close(weights(ours), weights(whole), rtol=0, atol=0)
    agree(whole, ours, x, state, pick=lambda output: output[0] + output[1][1].sum())
    agree(whole, ours, pack_sequence([x[0], x[1, :2]]), pick=lambda output: output[0].data)


@on_ranks(2, 3)
def test_the_styles_in_a_torchtitan_plan():
    mesh, sequence = init_device_mesh("cpu", (dist.get_world_size(),)), Shard(1)
    plan = {
        "table": FusedRowwiseParallel(input_layouts=Replicate(), output_layouts=sequence),
        "blocks.*.norm?": SequenceParallel(),
        "blocks.*.attention": PrepareModuleInput(
            input_layouts=sequence, desired_input_layouts=Replicate()
        ),
        "blocks.*.attention.w[qkv]": FusedColwiseParallel(),
        "blocks.*.attention.wo": FusedRowwiseParallel(output_layouts=sequence),
        "blocks.*.mlp.up": FusedColwiseParallel(input_layouts=sequence, blocks=2),
        "blocks.*.mlp.down": FusedRowwiseParallel(output_layouts=sequence),
        "norm": SequenceParallel(),
        "head": FusedColwiseParallel(input_layouts=sequence, output_layouts=Replicate()),
    }
    whole = Model()
    ours = parallelize_module(copy.deepcopy(whole), mesh, plan)
    assert ours.table.weight is ours.head.weight
    agree(whole, ours, tokens(6))


@on_ranks(3)
def test_the_styles_take_and_return_dtensors_of_any_length():
    torch.manual_seed(0)
    mesh, whole = init_device_mesh("cpu", (3,)), nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 4))
    plan = {
        "0": FusedColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "1": FusedRowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    ours = parallelize_module(copy.deepcopy(whole), mesh, plan)
    for length in (7, 4):  # torch.chunk gives 3, 3, 1 and 2, 2, 0
        x = torch.randn(2, length, 4, requires_grad=True)
        shards = distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_()
        got, wanted = ours(shards), whole(x)
        assert got.placements == (Shard(1),)
        for y in (got, wanted):
            full(y).sin().sum().backward()
        torch.testing.assert_close(
            (full(got), full(shards.grad), grads(ours)), (wanted, x.grad, grads(whole))
        )


def test_transformers_and_peft_stay_optional():
    program = """
import sys
sys.modules["transformers"] = sys.modules["peft"] = None
import torch, tp_layers
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
tp_layers.parallelize(torch.nn.LSTM(2, 2))(torch.ones(1, 2))
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


@on_ranks(2)
def test_compiled_blocks_with_dropout_inside_checkpoints_equal_eager_ones():
    torch.compiler.reset()
    block = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 4))
    model = nn.Sequential(nn.Sequential(block))
    parallelize(model, plan={"0.0.1": "colwise", "0.0.3": "rowwise"})
    model[0][0], x, results = checkpoint_wrapper(block), torch.randn(3, 5, 4), []
    for compiled in (False, True):
        if compiled:
            model.compile(backend="eager")
        torch.manual_seed(0)
        model.zero_grad()
        (y := model(x)).sin().sum().backward()
        results.append((y, grads(model)))
    torch.testing.assert_close(*results)


class Wrapper(nn.Sequential):
    def forward(self, x):
        return self[0](x)


@pytest.mark.parametrize("wrapped", [False, pytest.param(True, marks=pytest.mark.stress)])
@on_ranks(2)
def test_compiled_blocks_share_their_graphs(wrapped):
    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    whole, graphs = Model(), []
    whole.blocks = shaken(nn.ModuleList(Block(None) for _ in range(6)).double())
    whole, ours = twins(whole, plan=PLAN)
    agree(whole, ours, tokens())
    for index, block in enumerate(ours.blocks):
        if wrapped:  # the compiler then traces the block's hooks, and does not guard their absence
            ours.blocks[index] = block = Wrapper(block)
        block.compile(backend=count, fullgraph=True)
    for _ in range(2):  # a changed model's first call is audited, and so runs eagerly
        torch.testing.assert_close(ours(tokens()), whole(tokens()))
    assert 0 < len(graphs) <= 4
