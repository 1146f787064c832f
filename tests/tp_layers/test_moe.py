"""The routed experts, against every expert on every token."""

import contextlib
import gc
import os
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tp_layers import stats
from tp_layers.kernels import CommunicationError, RankMismatchError, settings
from tp_layers.kernels.compute import grouped_gemm
from tp_layers.kernels.moe import picks, routing
from tp_layers.kernels.moe.routing import Placement, count_tokens
from tp_layers.kernels.runtime.group import group_of
from tp_layers.kernels.runtime.request import request_for
from tp_layers.moe import moves, wgrad
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.layer import routed_experts
from tp_layers.recipes.verify.expert_cases import check_experts
from tp_layers.recipes.verify.setting import Setting
from tp_layers.schedule import trials

from ranks import DIED, on_ranks, run_ranks

PIPELINE = Setting("pipeline", torch.float64)


@pytest.mark.parametrize("backend", ["shm", "pipeline", "plain", "reference"])
@on_ranks(2, 3)
def test_any_routing(backend):
    size = dist.get_world_size()
    uneven = [90, 0, 41][:size]
    for chunks in (None, 3):
        at = Setting(backend, torch.float64, chunks=chunks)
        check_experts(at, [70] * size, 2 * size)
        check_experts(at, uneven, 4 * size, top_k=3, favoured=4)  # only rank 0 receives
        check_experts(at, uneven, size, top_k=1, favoured=1)
        check_experts(at, uneven, 4, stacked=True)  # on three ranks, the last has no expert
        check_experts(at, [0] * size, size)
        check_experts(at, [1] * size, 5, top_k=5, stacked=True)


@on_ranks(4)
def test_ranks_that_split_an_experts_width():
    for ranks_per_run in (2, 4):
        check_experts(PIPELINE, [300, 200, 0, 100], 2, ranks_per_run=ranks_per_run)


@on_ranks(2)
def test_with_one_hardware_queue_frozen_parts_and_checkpoints():
    def recomputed(layer, *inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    for one_queue in (False, True):
        with mock.patch.object(settings, "has_one_queue", return_value=one_queue):
            at = PIPELINE._replace(chunks=3)
            for frozen in ({"up"}, {"up", "down"}, {"x"}, {"x", "probs"}, ()):
                check_experts(at, [40, 50], 4, frozen=frozen)
                check_experts(at, [40, 50], 4, frozen=frozen, favoured=2, call=recomputed)


@contextlib.contextmanager
def exchanges():
    """Fills a list with each one's op, table and parts."""
    seen = []
    start = moves.start_exchange

    def spy(group, op, parts, rows):
        seen.append(SimpleNamespace(op=op, rows=rows, parts=parts))
        return start(group, op, parts, rows)

    with mock.patch.object(moves, "start_exchange", spy):
        yield seen


@on_ranks(2)
def test_a_token_travels_once_and_only_to_its_experts():
    with exchanges() as seen:
        check_experts(PIPELINE, [64, 64], 8, top_k=8, favoured=8, seed=1)
    assert [each.op for each in seen] == [f"expert_{way}" for way in WAYS]
    (_, sent), (received, _) = seen[0].rows
    assert 50 < min(sent, received) <= max(sent, received) <= 64  # a tenth have no expert
    with exchanges() as seen:
        check_experts(PIPELINE, [64, 64], 8, top_k=4, favoured=4)
    assert seen[0].rows[0] == [0, 0] and seen[0].rows[1][1] == 0


WAYS = "dispatch", "combine", "combine", "dispatch"


@on_ranks(2)
def test_counts_reach_the_host_once_and_miss_no_cache():
    check_experts(PIPELINE, [600, 600], 4)
    misses = request_for.cache_info().misses
    before = Counter(stats())
    with mock.patch.object(routing, "_on_host", wraps=routing._on_host) as read:
        check_experts(PIPELINE, [700, 511], 4, seed=1)
    assert read.call_count == 1 and request_for.cache_info().misses == misses
    calls = {op: count for (op, _), count in (Counter(stats()) - before).items()}
    assert calls == {"expert_counts": 1, "expert_dispatch": 4, "expert_combine": 4}  # two chunks


@on_ranks(2)
def test_the_same_bits_at_every_run_and_with_8_bits_on_the_wire():
    torch.set_num_threads(2)
    try:
        for compress in (None, "int8"):
            at = Setting("pipeline", torch.float32, compress=compress)
            runs = [check_experts(at, [500, 400], 8, 4, width=128, tolerance=0.03) for _ in "ab"]
            torch.testing.assert_close(*runs, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)
    with pytest.raises(AssertionError, match="output"):
        check_experts(at, [500, 400], 8, 4, width=128)
    check_experts(at._replace(backend="shm"), [500, 400], 8, 4, width=128)


@on_ranks(2)
def test_timing_happens_once_and_touches_no_gradient(tmp_path):
    os.environ.update(TP_LAYERS_TUNE="1", TP_LAYERS_SHM_DIR="/missing")
    os.environ["TP_LAYERS_CACHE_DIR"] = str(tmp_path)
    with mock.patch.object(trials, "fastest", wraps=trials.fastest) as fastest:
        for seed, favoured in enumerate((None, 2, 3)):
            check_experts(Setting(), [90, 100 + seed], 4, favoured=favoured, seed=seed)
    assert fastest.call_count == 1


def layer(x, weights, experts=4, width=8):
    chosen = torch.ones(len(x), experts, dtype=torch.bool)
    found = count_tokens(group_of(None, "pipeline"), Placement(experts, 2), chosen)
    up, down = (Projection((weight,), as_stack=lambda stack: stack) for weight in weights)
    return routed_experts(
        x, chosen / experts, found, Experts(up, lambda h, p: h * p[:, None], down)
    )


def two_weights(width=8):
    return [torch.randn(2, width, width, requires_grad=True) for _ in range(2)]


@on_ranks(2)
def test_weight_gradients_wait_for_an_earlier_layer_within_the_bound():
    def late_gradients():
        """Of the second layer, once the first one's backward has begun."""
        first, second, late = two_weights(), two_weights(), []
        between = layer(torch.randn(64, 8, requires_grad=True), first)
        compute = wgrad._Gradients.compute
        with mock.patch.object(wgrad._Gradients, "compute", autospec=True) as spy:
            spy.side_effect = compute
            between.register_hook(lambda _: late.append(spy.call_count))
            layer(between, second).sum().backward()
        assert all(weight.grad.isfinite().all() for weight in (*first, *second))
        return spy.call_count // 2 - late[0]

    os.environ["TP_LAYERS_SCHEDULE_MB"] = "1"
    assert late_gradients() > 0
    os.environ["TP_LAYERS_SCHEDULE_MB"] = "0.00001"
    assert late_gradients() == 0
    os.environ.update(TP_LAYERS_SCHEDULE_MB="1", TP_LAYERS_SCHEDULE="off")
    assert late_gradients() == 0


@on_ranks(2)
def test_faults_are_named_and_the_group_goes_on():
    rank = dist.get_rank()
    x = torch.randn(64, 8, requires_grad=True)
    with pytest.raises(RankMismatchError, match=r"expert_counts.*3 experts"):
        layer(x, two_weights(), experts=3 + rank)
    with pytest.raises(RankMismatchError, match=r"expert_dispatch.*width=16"):
        layer(torch.randn(64, 8 + 8 * rank), two_weights(8 + 8 * rank))
    with pytest.raises((RankMismatchError, TypeError), match="must have dtype"):
        layer(x.double() if rank else x, two_weights())

    def fail(_):
        raise KeyError

    weights = two_weights()
    between = layer(x, weights)
    between.register_hook(fail)
    with pytest.raises(KeyError):
        layer(between, weights).sum().backward()
    del between
    gc.collect()
    check_experts(PIPELINE, [40, 50], 4)


def die_between_the_passes():
    output = layer(torch.randn(64, 8), two_weights())
    if dist.get_rank():
        os._exit(1)
    with pytest.raises(CommunicationError, match=r"expert_combine: .*rank 1"):
        output.sum().backward()


def test_a_dead_rank_is_named():
    assert run_ranks(2, die_between_the_passes, fresh=True) == [None, DIED]


def test_positions_without_asking_the_device_for_their_number():
    mask = torch.rand(1000) < 0.3
    for device in ("cuda", "npu"):
        elsewhere = {"is_cpu": False, "device": SimpleNamespace(type=device)}
        moved = mask.as_subclass(type("Elsewhere", (torch.Tensor,), elsewhere))
        assert picks._positions(moved, int(mask.sum())).tolist() == mask.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize("vendor", ["torch", "npu", "faulty npu"])
def test_one_kernel_for_all_groups(vendor, stacked):
    counts = [3, 0, 17]
    x = torch.randint(-2, 3, (20, 16)).bfloat16()
    stack = torch.randint(-2, 3, (3, 24, 16)).bfloat16().mT
    wanted = torch.cat([rows @ matrix for rows, matrix in zip(x.split(counts), stack, strict=True)])

    def on_npu(x, weight, *, group_list, split_item, group_type, group_list_type):
        assert (split_item, group_type, group_list_type, group_list.dtype) == (3, 0, 1, torch.int64)
        matrices = weight[0] if weight[0].dim() == 3 else weight
        pairs = zip(x[0].split(group_list.tolist()), matrices, strict=True)
        return [torch.cat([rows @ matrix for rows, matrix in pairs]) + (vendor == "faulty npu")]

    grouped_gemm._passes_check.cache_clear()
    on_device = mock.Mock(return_value=torch.tensor(counts))
    serves = "_torch_has_one_kernel" if vendor == "torch" else "_is_npu"
    with (
        mock.patch.object(grouped_gemm, serves, return_value=True),
        mock.patch.dict(sys.modules, torch_npu=SimpleNamespace(npu_grouped_matmul=on_npu)),
        mock.patch.object(grouped_gemm, "warn_once") as warn,
    ):
        got = grouped_gemm.grouped_matmul(x, stack if stacked else list(stack), counts, on_device)
    assert torch.equal(got, wanted)
    assert on_device.called == (vendor == "npu" or (vendor == "torch" and stacked))
    assert warn.called == (vendor == "faulty npu")
