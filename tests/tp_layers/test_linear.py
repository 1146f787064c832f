import copy
import itertools
import os
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tp_layers
from tp_layers import ColumnParallelLinear, RowParallelLinear, functional, stats
from tp_layers.autograd import Plan
from tp_layers.kernels import RankMismatchError
from tp_layers.kernels.runtime.group import group_of
from tp_layers.recipes.verify.layer_cases import TOLERANCES, check_mlp
from tp_layers.recipes.verify.setting import Setting, expect

from ranks import on_ranks

EXACT = Setting(dtype=torch.float64)


@pytest.mark.parametrize("backend", ["shm", "pipeline", "plain", "reference"])
@on_ranks(1, 2, 3, 4)
def test_equals_the_unsharded_model(backend):
    shapes = [
        ((12, 2, 6), 24),
        ((7, 3, 5), 11),
        ((2, 5), 3),
        ((1, 2, 2, 4), 4),
        ((600, 2, 9), 17),
        ((0, 2, 3), 5),
    ]
    for dtype, (shape, hidden), sharded in itertools.product(TOLERANCES, shapes, (True, False)):
        check_mlp(Setting(backend, dtype), shape, hidden, sharded)
    check_mlp(Setting(backend, chunks=3), (13, 2, 6), 6 * dist.get_world_size(), keep_gathered=True)
    for options in ({}, {"keep_gathered": True}, {"sequence_parallel": False}):
        check_mlp(Setting(backend, chunks=3), (144, 2, 6), 7, **options)


@on_ranks(2)
def test_anything_may_be_frozen_and_is_then_skipped():
    names = ("input", "0.weight", "0.bias", "2.weight", "2.bias")
    for frozen in itertools.chain(*(itertools.combinations(names, n) for n in range(5))):
        check_mlp(EXACT, (6, 2, 4), 5, sequence_parallel=False, frozen=frozen)
        before = Counter(stats())
        check_mlp(EXACT, (6, 2, 4), 5, frozen=frozen)
        calls = Counter({op: count for (op, _), count in (Counter(stats()) - before).items()})
        trains = {name: name not in frozen for name in names}
        reaches_column = any(trains[name] for name in names[:3])
        assert calls == Counter(
            all_gather_matmul=1 + reaches_column,
            matmul_reduce_scatter=1 + trains["input"],
            all_gather_weight_grad=trains["0.weight"] + (trains["2.weight"] and not reaches_column),
            all_reduce=trains["2.bias"],
        ), frozen


@on_ranks(3)
def test_checkpointing_autocast_and_strided_inputs():
    def with_autocast(model, x):
        with torch.autocast("cpu"):
            y = model(x)
        assert y.dtype == torch.bfloat16
        return y

    def saving_matmuls():
        ours = torch.ops.tp_layers
        saved = [ours.column_forward.default, ours.pure_matmul.default]
        return create_selective_checkpoint_contexts(saved)

    for sharded in (True, False):
        for call in (
            lambda model, x: checkpoint(model, x, use_reentrant=False, context_fn=saving_matmuls),
            lambda model, x: checkpoint(model, x, use_reentrant=True),
            lambda model, x: checkpoint(model, x, use_reentrant=False),
            lambda model, x: model(x.transpose(0, 2).contiguous().transpose(0, 2)).mul_(1),
        ):
            check_mlp(EXACT, (7, 2, 4), 5, sharded, call=call)
        check_mlp(Setting(), (7, 2, 4), 5, sharded, call=with_autocast, tolerance=0.03)


@on_ranks(2)
def test_column_saves_its_shard_unless_told_to_keep_the_whole():
    x = torch.randn(3, 2, 4, requires_grad=True)
    y = ColumnParallelLinear(4, 6)(x)  # before torch 2.13, the saved tensors die with the output
    saved, _ = y.grad_fn.saved_tensors
    assert saved.data_ptr() == x.data_ptr()
    y = ColumnParallelLinear(4, 6, keep_gathered=True)(x)
    kept = y.grad_fn.saved_tensors[0].clone()
    for _ in range(3):  # overwrites both halves of the workspace
        ColumnParallelLinear(4, 6)(torch.randn(3, 2, 4))
    assert kept.shape == (12, 4) and torch.equal(kept, y.grad_fn.saved_tensors[0])
    y = ColumnParallelLinear(4, 6).requires_grad_(False)(x)
    assert y.grad_fn.saved_tensors[0] is None
    with torch.no_grad():
        assert not ColumnParallelLinear(4, 6, keep_gathered=True)(x).requires_grad


@pytest.mark.parametrize("skip_bias_add", [False, True])
@on_ranks(3)
def test_gathered_outputs_whole_inputs_and_returned_biases(skip_bias_add):
    torch.manual_seed(0)
    whole, x, dy = nn.Linear(5, 7), torch.randn(8, 2, 5, requires_grad=True), torch.randn(8, 2, 7)
    whole(x).backward(dy)
    options, share = {"skip_bias_add": skip_bias_add}, EXACT.share
    column = ColumnParallelLinear.from_linear(whole, gather_output=True, **options)
    row = RowParallelLinear.from_linear(whole, input_is_parallel=False, uneven=True, **options)
    own_x, row_x = share(x.detach()).requires_grad_(), x.detach().requires_grad_()
    for result, wanted, grad in (
        (column(own_x, seq_len=8), whole(x), dy),
        (row(row_x), share(whole(x)), share(dy)),
    ):
        y = sum(result) if skip_bias_add else result
        expect("y", y, wanted, 1e-5)
        y.backward(grad)
    got = own_x, column.weight, column.bias, row_x, row.weight, row.bias
    dw, db = whole.weight.grad, whole.bias.grad
    for tensor, wanted in zip(
        got, (share(x.grad), share(dw), share(db), x.grad, share(dw, 1), db), strict=True
    ):
        expect("gradient", tensor.grad, wanted, 1e-5)


@on_ranks(2)
def test_the_functions_with_a_length_that_changes_at_every_call():
    torch.manual_seed(0)
    up, down, bias = torch.randn(6, 4), torch.randn(4, 6), torch.randn(4, requires_grad=True)
    for length in (5, 1, 8, 3):
        x = torch.randn(length, 2, 4)
        hidden = tp_layers.column_parallel_linear(EXACT.share(x), EXACT.share(up), seq_len=length)
        y = tp_layers.row_parallel_linear(hidden, EXACT.share(down, 1), bias, uneven=True)
        expect("y", y, EXACT.share(x @ up.T @ down.T + bias), 1e-5)
        assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [2 * length] * 4


@on_ranks(1, 3)
def test_one_seed_gives_nn_linears_weights_at_any_size():
    for layer in (ColumnParallelLinear, RowParallelLinear):
        torch.manual_seed(5)
        wanted = nn.Linear(7, 5).state_dict()
        torch.manual_seed(5)
        torch.testing.assert_close(layer(7, 5).to_linear().state_dict(), wanted, rtol=0, atol=0)
        custom = layer(7, 5, init_method=nn.init.eye_).to_linear()
        assert torch.equal(custom.weight, torch.eye(5, 7)) and not custom.bias.any()


@on_ranks(2)
def test_state_dicts_load_only_where_they_belong():
    layer = ColumnParallelLinear(4, 6)
    states = [None, None]
    dist.all_gather_object(states, layer.state_dict())
    twin = copy.deepcopy(ColumnParallelLinear(4, 6, device="meta").to_empty(device="cpu"))
    twin.load_state_dict(states[dist.get_rank()])
    assert torch.equal(twin.weight, layer.weight) and twin.weight.tensor_model_parallel
    with pytest.raises(RuntimeError, match=f"shards of rank {1 - dist.get_rank()} of 2"):
        twin.load_state_dict(states[1 - dist.get_rank()])
    alone = ColumnParallelLinear(4, 3, group=dist.new_subgroups(1)[0])
    with pytest.raises(RuntimeError, match="rank 0 of 1"):
        twin.load_state_dict(alone.state_dict())
    assert torch.equal(twin.weight, layer.weight)


@on_ranks(2)
def test_bad_inputs_raise_on_every_rank():
    column, row, rank = ColumnParallelLinear(4, 6), RowParallelLinear(6, 4), dist.get_rank()
    with pytest.raises(ValueError, match="length 5 does not divide over 2 ranks"):
        row(torch.ones(5, 3))
    with pytest.raises(RankMismatchError, match="splits"):
        column(torch.ones(2 + rank, 4))
    with pytest.raises((ValueError, RankMismatchError), match="must hold 2 steps, got 3"):
        column(torch.ones(3, 4), seq_len=5)
    with pytest.raises((ValueError, RankMismatchError), match=r"shape \[sequence, ..., 4\]"):
        column(torch.ones(3, 4 + rank))
    x = torch.ones(2, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(row(column(x)).sum(), x, create_graph=True)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        column(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@pytest.mark.parametrize("start", [None, 256.0])
@on_ranks(2)
def test_a_16_bit_weight_gradient_is_rounded_once(backend, start):
    """In bf16 256 + 1 is 256, so each piece after the first would add nothing."""
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"  # too small to hold the gathered rows
    rows, width, half = 600, 64, {"dtype": torch.bfloat16}
    steps = torch.zeros(rows, width, **half)
    steps[::100], steps[0] = 1, 1 if start else 256
    for function in (functional.column, functional.row):
        weight = torch.ones(width, width, **half, requires_grad=True)
        total = torch.full_like(weight, start or torch.nan)
        sink = SimpleNamespace(open=lambda t=total: (t, bool(start)), close=lambda _: None)
        plan = Plan(group_of(None, backend, chunks=8), True, sink=sink)
        x = steps if function is functional.column else steps.repeat(2, 1)
        y = function(x.clone().requires_grad_(), weight, None, plan)
        y.backward(torch.ones_like(y))
        assert (total == (256 + 12 if start else torch.tensor(2 * 261.0).bfloat16())).all()


@on_ranks(2)
def test_parameters_keep_their_marks():
    def marks(layer):
        return [dict(vars(parameter)) for parameter in layer.parameters()]

    def assigned(layer):
        layer.load_state_dict(layer.state_dict(), assign=True)
        return layer

    for kind in (ColumnParallelLinear, RowParallelLinear, tp_layers.SequenceParallelLSTM):
        wanted = marks(kind(4, 6))
        assert wanted[0]["tensor_model_parallel"]
        assert marks(kind(4, 6, device="meta").to_empty(device="cpu")) == wanted
        for change in (copy.deepcopy, assigned, lambda layer: layer.to("meta")):
            assert marks(change(kind(4, 6))) == wanted
