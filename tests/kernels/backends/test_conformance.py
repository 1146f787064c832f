"""One suite for every backend that runs on a CPU."""

import os
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import FallbackWarning, coc_ops
from tp_layers.kernels.compute import native
from tp_layers.kernels.validation import DTYPES
from tp_layers.recipes.verify.op_cases import OPS, check_op, check_w8a16
from tp_layers.recipes.verify.setting import Setting

from conformance import check_cases, draw_cases
from ranks import on_ranks, run_ranks

every_backend = pytest.mark.parametrize("backend", ["shm", "pipeline", "plain", "reference"])


@every_backend
@pytest.mark.parametrize(
    "ranks, workspace", [(1, "16"), (2, "16"), (2, "0.07"), (3, "0.07"), (4, "16")]
)
def test_any_shape_is_exact(backend, ranks, workspace):
    used = run_ranks(
        ranks, check_cases, backend=backend, cases=draw_cases(ranks), workspace=workspace
    )
    assert used == [{backend if ranks > 1 else "reference"}] * ranks


@on_ranks(8, fresh=True)
def test_more_ranks_than_cores():
    for op in OPS * 5:
        check_op(Setting("shm"), op, [70] * 8, 140, [9] * 8)


@every_backend
@on_ranks(1, 3)
def test_w8a16(backend):
    for dtype in (torch.float16, torch.bfloat16):
        for per, group_size in (("tensor", 0), ("channel", 0), ("group", 32), ("group", 128)):
            check_w8a16(Setting(backend, dtype), 7, 80, 33, per, group_size)
    check_w8a16(Setting(backend, torch.float16), 3, 1100, 300, "group", 64)  # several strips


@every_backend
@on_ranks(3)
def test_bits_repeat_and_all_reduce_agrees_on_every_rank(backend):
    torch.manual_seed(dist.get_rank())
    for dtype in DTYPES:
        for m in (5, 900):
            a, b = torch.randn(m, 70).to(dtype), torch.randn(70, 200).to(dtype)
            first, second = (
                coc_ops.matmul_all_reduce(a, b, a.new_empty(m, 200), backend=backend) for _ in "12"
            )
            assert torch.equal(first, second)
            dist.broadcast(second, 0)
            assert torch.equal(first, second)


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(3)
def test_low_precision_terms_are_summed_in_fp32(backend):
    term = torch.full((3, 1), [256.0, 1.0, 1.0][dist.get_rank()], dtype=torch.bfloat16)
    total = coc_ops.matmul_reduce_scatter(
        term, torch.ones_like(term[:1]), term[:1].clone(), backend=backend
    )
    assert total.item() == 258  # in bf16, 256 + 1 is 256


@every_backend
@on_ranks(2)
def test_nan_and_inf_reach_the_output_and_no_later_call(backend):
    for dtype in DTYPES:
        a, b = torch.ones(4, 3, dtype=dtype), torch.ones(3, 5, dtype=dtype)
        if dist.get_rank() == 1:
            a[0, 0], a[1, 1] = torch.nan, -torch.inf
        wanted = torch.tensor([torch.nan, -torch.inf, 6, 6], dtype=dtype)[:, None].expand(4, 5)
        out = coc_ops.matmul_all_reduce(a, b, a.new_empty(4, 5), backend=backend)
        torch.testing.assert_close(out, wanted, equal_nan=True)
        out = coc_ops.all_gather_matmul(a, b, a.new_empty(8, 5), backend=backend)
        assert out[4].isnan().all() and out[5].isneginf().all() and (out[:4] == 3).all()
        for op in OPS:
            check_op(Setting(backend, dtype), op, [1, 2], 2, [3, 3])


@every_backend
@on_ranks(4)
def test_overlapping_groups(backend):
    groups = [dist.new_group(members) for members in ([0, 1, 2], [1, 3], [2, 3], [3])]
    for op in OPS:
        for group in filter(lambda g: isinstance(g, dist.ProcessGroup), groups):
            check_op(Setting(backend, group=group), op, [3] * group.size(), 4, [5] * group.size())


@on_ranks(2)
def test_defaults_follow_mindspeed():
    torch.manual_seed(0)
    whole, square, tall = torch.randn(5, 4), torch.randn(4, 4), torch.randn(6, 4)
    shard, out, gathered = (
        whole.tensor_split(2)[dist.get_rank()],
        torch.empty(5, 4),
        torch.empty(5, 4),
    )
    before = Counter(stats())
    assert coc_ops.all_gather_matmul(shard, square, out) is out
    torch.testing.assert_close(out, whole @ square)
    strided = torch.empty(6, 5).T
    results = coc_ops.all_gather_matmul_v2(
        shard, tall.requires_grad_(), strided, gathered, torch.ones(1, 6)
    )
    assert results[0] is strided and results[1] is gathered and torch.equal(gathered, whole)
    torch.testing.assert_close(strided, whole @ tall.T + 1)
    assert Counter(stats()) - before == {
        ("all_gather_matmul", "shm"): 1,
        ("all_gather_matmul_v2", "shm"): 1,
    }
    os.environ["TP_LAYERS_BACKEND"] = "pipeline"
    coc_ops.all_gather_matmul(shard, square, out, transposed=True)
    torch.testing.assert_close(out, whole @ square.T)
    assert (Counter(stats()) - before)["all_gather_matmul", "pipeline"] == 1


@every_backend
@on_ranks(2)
def test_inference_mode_leaves_workspaces_usable(backend):
    for context in (torch.inference_mode, torch.enable_grad):
        with context():
            for op in OPS:
                check_op(Setting(backend, torch.float64), op, [300, 300], 8, [8, 8])


@on_ranks(2, fresh=True)
def test_one_rank_without_the_extension_moves_all_off_shm():
    if dist.get_rank() == 1:
        native.lib, native.WHY_MISSING = None, "no compiler"
    with pytest.warns(FallbackWarning, match="instead of shm: rank 1: no compiler") as seen:
        for op in OPS:
            for dtype in DTYPES:
                check_op(Setting(dtype=dtype), op, [300, 7], 40, [9, 50])
    assert len(seen) == 1


def test_one_process_needs_no_group():
    a, b = torch.randn(3, 4), torch.randn(4, 5)
    for op in (coc_ops.pure_matmul, coc_ops.matmul_reduce_scatter, coc_ops.all_gather_matmul):
        torch.testing.assert_close(op(a, b, torch.empty(3, 5)), a @ b)


def test_overwriting_a_saved_tensor_is_seen_by_autograd():
    out = torch.ones(16, 4)
    loss = (out * torch.ones(4, requires_grad=True)).sum()
    coc_ops.pure_matmul(torch.ones(16, 3), torch.ones(3, 4), out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_results_of_functional_collectives_are_operands_like_any_other():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    a, b, bias = map(AsyncCollectiveTensor, (torch.ones(16, 3), torch.ones(3, 4), torch.ones(4)))
    assert (coc_ops.matmul_all_reduce(a, b, torch.empty(16, 4), bias) == 4).all()
