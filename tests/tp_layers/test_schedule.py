"""Deferred weight gradients and early re-gathers in our own layers, against unsharded ones."""

import copy
import gc
import json
import os
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from schedules import deferrals, force, stretches
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tp_layers
from tp_layers import ColumnParallelLinear, RowParallelLinear
from tp_layers.kernels import RankMismatchError, open_ops
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.group import group_of
from tp_layers.schedule import backlog, choice, link_load, lookahead, order

from ranks import on_ranks
from unsharded import batch, decoder, same_step, twins

WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Twins:
    """Four blocks, whole and sharded."""

    def __init__(self, sequence_parallel=True, group=None, **options):
        torch.manual_seed(0)
        self.whole = nn.Sequential(*(Block() for _ in range(4))).double()
        self.ours = copy.deepcopy(self.whole)
        self.is_sharded, self.group = sequence_parallel, group
        common = {"sequence_parallel": sequence_parallel, "uneven": True, "group": group}
        for block in self.ours:
            block.up = ColumnParallelLinear.from_linear(block.up, **common, **options)
            block.down = RowParallelLinear.from_linear(block.down, **common)

    def losses(self, length=11, seed=0, run=lambda model, x: model(x), ours=None):
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(length, 2, WIDTH, generator=generator).double().requires_grad_()
        ours = ours or self.ours
        if self.is_sharded:
            y = run(ours, tp_layers.split_sequence(x, group=self.group))
            y = tp_layers.gather_sequence(y, seq_len=length, group=self.group)
        else:
            y = run(ours, x)
        return self.whole(x).square().mean(), y.square().mean()

    def wanted(self, name):
        """This rank's part of the whole parameter's gradient."""
        grad, ranks = self.whole.get_parameter(name).grad, self.ours[0].up.group
        if grad is None or name.endswith("down.bias"):
            return grad
        return grad.tensor_split(ranks.size, int("down" in name))[ranks.rank]

    def check(self):
        for name, parameter in self.ours.named_parameters():
            grad = parameter.grad
            grad = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
            torch.testing.assert_close(grad, self.wanted(name))

    def step(self, **options):
        for loss in self.losses(**options):
            loss.backward()
        self.check()


@pytest.mark.parametrize("backend", ["pipeline", "plain", "shm", "reference"])
@on_ranks(2, 3)
def test_gradients_accumulate_as_the_unsharded_models(backend):
    force("regather", backend)
    for options in ({}, {"sequence_parallel": False}, {"keep_gathered": True}):
        models = Twins(**options)
        for model in (models.whole, models.ours):
            model[1].up.weight.requires_grad_(False)
            model[2].down.requires_grad_(False)
        with deferrals() as deferred:
            for length in (11, 2, 24):
                models.step(length=length)
        assert deferred.call_count == 3 * 6


def events_of(models):
    """In backward: "gather", "regather", "reduce", and "wgrad" for each GEMM of one."""
    events = []
    start, add = open_ops.start, WeightGradient.add
    names = {Op.OPEN_ALL_GATHER_MATMUL: "gather", Op.ALL_GATHER_WEIGHT_GRAD: "regather"}

    def spy(group, op, *rest):
        if op != Op.ALL_REDUCE:  # of Row's bias
            events.append(names.get(op, "reduce"))
        return start(group, op, *rest)

    loss = models.losses(12)[1]
    with (
        mock.patch.object(open_ops, "start", spy),
        mock.patch.object(WeightGradient, "add", lambda *a: events.append("wgrad") or add(*a)),
    ):
        loss.backward()
    return events


@on_ranks(2)
def test_a_weight_gradient_runs_behind_a_later_transfer_unless_memory_forbids():
    def most_queued():
        """The most layers whose δY had come, but not their weight gradient, at a transfer."""
        queued = most = 0
        for event in events_of(Twins()):
            most = max(most, queued) if event in ("gather", "reduce") else most
            queued += {"gather": 1, "reduce": 1, "wgrad": -1 / 4}.get(event, 0)
        assert queued == 0
        return most

    force("regather")
    assert most_queued() >= 1
    os.environ["TP_LAYERS_SCHEDULE_MB"] = "0.00001"
    assert most_queued() == 0


@pytest.mark.parametrize("parts", ["wgrad", "regather"])
@on_ranks(2)
def test_the_regather_starts_before_the_activations_backward(parts):
    force(parts)
    models, counts = Twins(), []

    def count(module, args, output):
        regathers = lambda: tp_layers.stats().get(("all_gather_weight_grad", "pipeline"), 0)  # noqa: E731
        before = regathers()
        output.register_hook(lambda _: counts.append(regathers() - before))

    for block in models.ours:
        block.up.register_forward_hook(count)
    models.step()
    assert counts == ([1, 2, 3, 4] if parts == "regather" else [0, 1, 2, 3])


@on_ranks(2)
def test_every_hook_reads_a_complete_gradient():
    force("regather")
    models, seen = Twins(), Counter()

    def check(kind, name, grad):
        torch.testing.assert_close(grad, models.wanted(name))
        seen[kind] += 1

    for name, parameter in models.ours.named_parameters():
        parameter.register_hook(lambda grad, name=name: check("tensor", name, grad))
        parameter.register_post_accumulate_grad_hook(lambda p, n=name: check("after", n, p.grad))
    block = models.ours[2]
    block.register_full_backward_hook(
        lambda *_: [check("module", f"2.{n}", p.grad) for n, p in block.named_parameters()] and None
    )
    models.step()
    assert seen == {"tensor": 16, "after": 16, "module": 4}


@on_ranks(2)
def test_autograd_grad_a_kept_graph_and_two_forward_passes():
    force("regather")
    models = Twins()
    losses = [a + b for a, b in zip(models.losses(), models.losses(6, seed=1), strict=True)]
    for loss in losses:
        loss.backward(retain_graph=True)
    models.check()
    (grad,) = torch.autograd.grad(losses[1], [models.ours[1].up.weight], retain_graph=True)
    torch.testing.assert_close(grad, models.wanted("1.up.weight"))
    for loss in losses:
        loss.backward()
    models.check()


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_activation_checkpointing_and_a_weight_used_twice(reentrant):
    def run(model, x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    force("regather")
    models = Twins()
    for model in (models.whole, models.ours):
        model[3].up.weight = model[0].up.weight
    models.step(run=run)
    models.step()


@on_ranks(2)
def test_selective_checkpointing_does_not_replay_a_trials_results(tmp_path):
    def run(model, x):
        saved = [
            torch.ops.tp_layers.column_forward.default,
            torch.ops.tp_layers.row_forward.default,
        ]
        contexts = lambda: create_selective_checkpoint_contexts(saved)  # noqa: E731
        return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    os.environ.update(TP_LAYERS_TUNE="1", TP_LAYERS_CACHE_DIR=str(tmp_path))
    Twins().step(length=200, run=run)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP", "FSDP without our fence"])
@on_ranks(4)
def test_data_parallelism_reduces_complete_gradients(wrapper):
    force("regather")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    models = Twins(group=mesh["tp"])
    ours = models.ours
    if wrapper == "DDP":
        group = mesh["dp"].get_group()
        ours = DistributedDataParallel(ours, process_group=group, bucket_cap_mb=1e-4)
    else:
        for module in (*ours, ours):
            fully_shard(module, mesh=mesh["dp"])

    def step():
        for seed in range(2):
            x = torch.randn(11, 2, WIDTH, generator=torch.Generator().manual_seed(seed)).double()
            (models.whole(x).square().mean() / 2).backward()
        models.losses(seed=mesh["dp"].get_local_rank(), ours=ours)[1].backward()

    if "without" in wrapper:  # so this test would see the fault that the fence prevents
        with mock.patch.object(lookahead, "_is_fence", lambda name: False):
            step()
        assert any(parameter.grad is None for parameter in ours.parameters())
        return
    for _ in range(2):
        step()
        models.check()


@on_ranks(2)
def test_an_exception_in_backward_leaves_nothing_queued():
    force("regather")
    models = Twins()
    with models.ours[2].up.register_forward_hook(
        lambda module, args, output: output.register_hook(lambda _: 1 / 0) and None
    ):
        loss = models.losses()[1]
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    gc.collect()
    assert not backlog._backlogs
    models.ours.zero_grad()
    models.step()
    assert not group_of(None).communicator._open.entries


@on_ranks(2)
def test_a_gradient_that_is_overwritten_while_it_waits_is_an_error():
    force("regather")
    models, grads = Twins(), []
    up = models.ours[3].up
    up.register_forward_hook(lambda m, args, output: output.register_hook(grads.append) and None)
    up.register_forward_pre_hook(
        lambda m, args: args[0].register_hook(lambda _: grads[0].zero_() is None or None) and None
    )
    loss = models.losses()[1]
    with mock.patch.object(backlog.Backlog, "_fill"), pytest.raises(RuntimeError, match="in place"):
        loss.backward()


@on_ranks(2)
def test_bad_and_unequal_settings_are_named():
    models = Twins()
    force("everything")
    with pytest.raises(ValueError, match="TP_LAYERS_SCHEDULE must be one of off, wgrad"):
        models.losses()
    force(("wgrad", "regather")[dist.get_rank()])
    with pytest.raises(RankMismatchError, match=r"(?s)schedule wgrad.*schedule regather"):
        models.losses()
    force("regather")
    models.step()


def how_it_runs(length):
    models = Twins()
    with deferrals() as deferred:
        models.step(length=length)
    return deferred.called, choice.describe_layers(group_of(None))


@on_ranks(2)
def test_by_default_it_stays_off_on_one_host():
    deferred, how = how_it_runs(200)
    assert not deferred and how.endswith("the ranks share a host, whose link is fast")


@pytest.mark.filterwarnings("ignore")
@on_ranks(2)
def test_between_hosts_it_follows_the_link_and_repeats_a_close_call(tmp_path):
    folder = tmp_path / str(dist.get_rank())
    folder.mkdir()
    os.environ.update(TP_LAYERS_SHM_DIR=str(folder), TP_LAYERS_CACHE_DIR=str(tmp_path))
    assert not how_it_runs(20)[0]
    # Of each two close calls, the second repeats the first.
    loads = {5: 2, 0.01: 0, 0.7: 1, 0.5: 1, 0.1: 0, 1.6: 1, 2.1: 1, 3: 2}
    for load, parts in loads.items():
        choice.forget(group_of(None))
        rows = 2 * (1 << 20) // (8 * WIDTH)
        times = [load * rows / 10, 256 * 2 / 36]  # as `speed` scales them
        with mock.patch.object(link_load, "_seconds", side_effect=times):
            assert how_it_runs(200)[0] == (parts > 0)
            hidden = torch.ones(1, WIDTH).double()
            assert (choice.why_no_stretch(group_of(None), hidden, 400) is None) == (parts > 1)
    choice.forget(group_of(None))
    how_it_runs(200)  # and with a real measurement


@on_ranks(2)
def test_large_transfers_stay_open_together():
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.01"
    group, done = group_of(None, "pipeline"), []
    weight = mock.Mock(matrix=torch.ones(64, 2), multiply=lambda *_: done.append(True))
    started = [
        open_ops.start_gather_matmul(group, torch.ones(40, 64), weight, None, [40, 40])
        for _ in range(3)
    ]
    assert not done  # the GEMM is part of the wait
    for pending in started:
        pending.wait()
    assert done


@on_ranks(2)
def test_compiled_layers_say_that_they_stand_aside():
    layer = ColumnParallelLinear(8, 8)
    with mock.patch.object(choice, "say_once") as say:
        torch.compile(layer, backend="eager", fullgraph=True)(torch.randn(4, 8))
    assert "torch.compile orders the ops itself" in say.call_args.args[0]


@pytest.mark.parametrize("winner", ["each op", "pieces", "stretch of 2"])
@on_ranks(2)
def test_timing_runs_whole_blocks_and_its_choice_is_stored(winner, tmp_path):
    def time_all(runs, device):
        for run in runs:
            run()
        timed.append(len(runs))
        return [1.0] * (len(runs) - 1) + [1.0 if winner == "each op" else 0.5]

    os.environ.update(TP_LAYERS_TUNE="1", TP_LAYERS_CACHE_DIR=str(tmp_path))
    timed = []
    with mock.patch.object(tuning, "_time_all", time_all):
        for is_stored in (False, True):
            timed.clear()
            choice.forget(group_of(None))
            if winner == "stretch of 2":
                whole, ours = twins(decoder())
                same_step(whole, ours, batch(4, 64))
                same_step(whole, ours, batch(4, 64))
                with stretches() as seen:
                    same_step(whole, ours, batch(4, 64))
                assert len(seen) == 3
            else:
                models = Twins()
                state = torch.get_rng_state()
                models.step(length=200)
                assert torch.equal(state, torch.get_rng_state())
                assert how_it_runs(200)[0] == (winner == "pieces")
            assert bool(timed) != is_stored


@pytest.mark.parametrize("one_queue", [False, True])
@pytest.mark.parametrize("chunks", [2, 4, 8])
def test_the_order_keeps_each_chunks_stages_in_turn_and_beats_stage_by_stage(chunks, one_queue):
    costs = (4, 0, 33, 0, 12)  # a Llama's
    found = order.best_order(costs, chunks, one_queue)
    for chunk in range(chunks):
        assert [stage for stage, each in found if each == chunk] == list(range(5))
    stages = [stage for stage, _ in found]
    ours, plain = (order.makespan(s, costs, 8, one_queue) for s in (stages, sorted(stages)))
    assert ours <= (1 if chunks == 2 else 0.95) * plain
    assert one_queue or chunks == 2 or ours < 1.08 * chunks * sum(costs)


@on_ranks(2)
def test_a_timeline_shows_gemms_transfers_and_waits_on_the_profilers_clock(tmp_path):
    force("regather")
    layer = ColumnParallelLinear(64, 64)
    x = torch.randn(32, 64, requires_grad=True)
    layer(x)
    with tp_layers.timeline(tmp_path), torch.profiler.record_function("step"):
        time.sleep(0.01)
        layer(x).sum().backward()
        time.sleep(0.01)
    events = json.loads((tmp_path / f"rank-{dist.get_rank()}.json").read_text())["traceEvents"]
    (step,) = (event for event in events if event["name"] == "step")
    ours = [event for event in events if event["pid"] == "tp-layers"]
    assert all(step["ts"] < event["ts"] < step["ts"] + step["dur"] for event in ours)
    link = {event["name"] for event in ours if event["tid"] == f"from rank {1 - dist.get_rank()}"}
    assert link == {"all_gather_matmul", "all_gather_weight_grad", "matmul_reduce_scatter"}
    assert any(event["tid"] == "waits" for event in ours)
    assert any(event["tid"] == "GEMMs" or "mm" in event["name"] for event in events)
