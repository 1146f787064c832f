"""The very kernels that a GPU runs, under Triton's interpreter on real CPU ranks."""

import functools
import logging
import os
import signal
import sys
import time
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import BackendUnavailableError, CommunicationError, coc_ops, layer_ops
from tp_layers.kernels.backends.triton.protocol import Trouble
from tp_layers.kernels.backends.triton.tiles import ARCHITECTURES, Machine
from tp_layers.kernels.backends.triton.watch import Watch
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.rounds import Span
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import LOW_PRECISION
from tp_layers.kernels.runtime.group import group_of
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from conformance import check_cases, draw_cases
from int8_checks import DTYPES, check_kernels
from ranks import DIED, close_pool, on_ranks, run_ranks, slow
from triton_ranks import FOLDER, interpret, needs_triton, opened

pytestmark = needs_triton
CPU = torch.device("cpu")
BF16 = Setting("triton", torch.bfloat16)


@pytest.fixture(scope="module", autouse=True)
def ranks_with_triton_end_here():
    yield
    close_pool()


@on_ranks(2, fresh=True)
def test_without_the_interpreter_a_cpu_imports_no_triton():
    with (
        pytest.raises(BackendUnavailableError, match="Triton is not installed"),
        mock.patch("importlib.util.find_spec", return_value=None),
    ):
        check_op(BF16._replace(group=dist.new_group()), OPS[0], [2, 2], 8, [8, 8])
    sys.path.insert(0, str(FOLDER))
    check_op(BF16._replace(backend=None), OPS[0], [2, 2], 8, [8, 8])
    with pytest.raises(BackendUnavailableError, match="TRITON_INTERPRET=1"):
        check_op(BF16, OPS[0], [2, 2], 8, [8, 8])
    assert "triton" not in sys.modules


def check_interpreted(cases, workspace):
    interpret()
    return check_cases("triton", cases, workspace)


@pytest.mark.parametrize(
    "ranks, workspace", [(2, "16"), (3, "0.06"), pytest.param(4, "16", marks=pytest.mark.stress)]
)
def test_any_shape_is_exact(ranks, workspace, stress):
    cases = draw_cases(ranks, 120 if stress else 36 // ranks, LOW_PRECISION, longest=70, widest=70)
    used = run_ranks(ranks, check_interpreted, cases=cases, workspace=workspace)
    assert used == [{"triton"}] * ranks


@on_ranks(2)
def test_it_passes_the_self_check_and_serves_only_when_asked():
    interpret(self_check=True)
    check_op(BF16, OPS[0], [3, 4], 16, [16, 16])
    check_op(BF16._replace(backend=None), OPS[0], [3, 4], 16, [16, 16])
    assert opened(CPU).failed_ops == {}
    before = Counter(stats())
    check_op(BF16._replace(backend=None), OPS[2], [3, 4], 16, [16, 16])
    assert Counter(stats()) - before == {(OPS[2], "shm"): 1}
    with pytest.raises(BackendUnavailableError, match="fp16 and bf16 only"):
        check_op(Setting("triton"), OPS[0], [3, 4], 16, [16, 16])


@on_ranks(3)
def test_aligned_matrices_and_streaming():
    """Widths that TMA takes, in both layouts, with more rows than the workspace holds."""
    interpret()
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.06"
    for op in OPS:
        check_op(BF16, op, [40, 0, 33], 48, [40, 64, 8], transposed=False)
        check_op(BF16, op, [130, 1, 75], 64, [8, 16, 8])
        check_op(BF16, op, [0, 0, 0], 64, [8, 16, 8])
        check_op(BF16, op, [2, 1, 2], 0, [8, 0, 8])
    with pytest.raises(BackendUnavailableError, match="too wide for the workspace"):
        check_op(BF16, OPS[0], [1, 1, 1], 10000, [1, 1, 1])


@on_ranks(3)
def test_the_layers_forward_and_backward_with_a_slow_rank():
    interpret()
    from triton.runtime.interpreter import InterpretedFunction

    run, launches = InterpretedFunction.run, Counter()

    def sometimes_late(kernel, *arguments, **options):
        launches[kernel.__name__] += 1
        if launches.total() % 7 == 3 * dist.get_rank():
            time.sleep(0.1)
        run(kernel, *arguments, **options)

    size, before = dist.get_world_size(), Counter(stats())
    with mock.patch.object(InterpretedFunction, "run", sometimes_late):
        check_mlp(BF16, (35, 2, 32), 24 * size)
        check_mlp(BF16._replace(dtype=torch.float16, chunks=2), (7, 3, 10), 13)
        check_mlp(BF16, (1, 2, 16), 1, frozen=["0.weight", "2.weight"])
        check_mlp(BF16, (5, 2, 16), 16 * size, sequence_parallel=False)
    assert {name for op, name in Counter(stats()) - before if "matmul" in op} == {"triton"}


def train_megatron():
    interpret()
    from tp_layers.recipes.verify.megatron_case import check_megatron

    start_megatron(CPU, 2)
    before = Counter(stats())
    check_megatron(BF16)
    assert (Counter(stats()) - before)["all_gather_weight_grad", "triton"] > 0


def test_a_megatron_step_matches_stock(stress):
    if not stress:
        pytest.skip("it is slow; `make stress` runs it")
    assert DIED not in run_ranks(2, train_megatron)


@on_ranks(3)
def test_sums_are_in_fp32_repeat_and_agree_on_every_rank():
    interpret()
    rank, options = dist.get_rank(), {"backend": "triton"}
    term = torch.full((3, 1), [256.0, 1.0, 1.0][rank], dtype=torch.bfloat16)
    total = coc_ops.matmul_reduce_scatter(term, term[:1] / term[:1], term[:1].clone(), **options)
    assert total.item() == 258  # in bf16, 256 + 1 is 256

    torch.manual_seed(rank)
    a, b = torch.randn(20, 40).bfloat16(), torch.randn(40, 24).bfloat16()
    in_one_shot, in_two_steps = (
        coc_ops.matmul_all_reduce(a, b, a.new_empty(20, 24), chunks=chunks, **options)
        for chunks in (None, 2)
    )
    first_ranks, wanted = in_one_shot.clone(), a.double() @ b.double()
    dist.broadcast(first_ranks, 0)
    dist.all_reduce(wanted)
    assert torch.equal(in_one_shot, in_two_steps) and torch.equal(in_one_shot, first_ranks)
    torch.testing.assert_close(in_one_shot.double(), wanted, rtol=2**-8, atol=0.1)

    if rank == 1:
        a[0, 0] = torch.nan
    out = coc_ops.all_gather_matmul(a, b, a.new_empty(60, 24), **options)
    assert out.isnan().any(1).nonzero().tolist() == [[20]]
    with torch.inference_mode():
        check_op(BF16, OPS[0], [1, 1, 1], 40, [24] * 3)


@on_ranks(2)
def test_the_weight_gradient_adds_to_main_grad_and_rounds_once():
    interpret()
    whole, shard = torch.ones(6, 16).bfloat16() / 4, torch.ones(3, 16).bfloat16()
    weight = torch.ones(16, 16).bfloat16()
    for dtype, old, new in [(torch.float32, 1000, 1001.5), (torch.bfloat16, 256, 258)]:
        for chunks in (1, 3):  # 256 + 0.5 is 256 in bf16
            main_grad, where = (
                torch.full((16, 16), old, dtype=dtype),
                group_of(None, "triton", chunks),
            )
            layer_ops.column_backward(
                whole, weight, shard, main_grad, True, False, [3, 3], 32, where.name
            )
            assert (main_grad == new).all()
    strided = torch.full((16, 16), torch.nan).T
    layer_ops.row_backward(shard, weight, whole, strided, False, [3, 3], 32, where.name)
    assert (strided == 1.5).all()


@on_ranks(2)
def test_offsets_pass_32_bits():
    """The matrices span gigabytes of addresses, of which only a few pages are ever touched."""
    interpret()
    from tp_layers.kernels.backends.triton import schedules

    workspace, far, rank = opened(CPU)._workspace, 2**31 // 15 + 9, dist.get_rank()
    call, spans = Call("op", torch.float16, (1, 1), 15), (Span(1, 0, 0, 0), Span(1, far, 0, 1))
    whole, identity = torch.empty(far + 1, 15, dtype=torch.float16), torch.eye(15).half()
    shard = torch.full((1, 15), rank + 1.0).half()
    with mock.patch.object(schedules, "plan_rounds", return_value=(spans,)):
        schedules.all_gather_matmul(workspace, call, shard, identity, whole, None, None)
        assert (whole[0] == 1).all() and (whole[far] == 2).all()
        schedules.matmul_reduce_scatter(workspace, call, whole, identity, shard, None)
        assert (shard == 2 * (rank + 1)).all()


@on_ranks(2)
def test_ranks_that_disagree_get_an_error():
    interpret()
    rank = dist.get_rank()
    with pytest.raises(CommunicationError, match=f"rank {1 - rank} (made another call|failed)"):
        check_op(BF16, OPS[0], [2, 2], 8 + rank, [8, 8])


def lose_a_rank(op, fate):
    interpret()
    call = functools.partial(check_op, BF16, op, [2, 0, 2], 8, [8, 8, 8])
    call()
    dist.barrier()
    os.environ["TP_LAYERS_TIMEOUT"] = "1"
    if dist.get_rank() == 1 and fate == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 1:
        dist.barrier()  # until the peers have given up
        call()  # what they sent before that is still good
    errors = []
    for _ in range(2):
        with pytest.raises(CommunicationError) as raised:
            call()
        errors.append(str(raised.value))
    if dist.get_rank() != 1 and fate != "dies":
        dist.barrier()
    return errors


@pytest.mark.parametrize("op, fate", [(OPS[2], "is too late"), slow(OPS[0], "dies")])
def test_a_peer_that_never_comes_is_named(op, fate):
    first, lost, last = run_ranks(3, lose_a_rank, fresh=fate == "dies", op=op, fate=fate)
    for error, later in (first, last):
        assert f"{op}: timed out after 1 s waiting for rank 1 (" in error
        assert "failed earlier" in later
    assert lost == DIED if fate == "dies" else "rank 0 and rank 2 failed" in lost[0]


def test_a_report_is_logged_although_the_host_makes_no_call(caplog):
    report = torch.zeros(16, dtype=torch.int64)
    watch = Watch(Wire(None), report)
    watch.log_in_background()
    assert watch.error("op") is None
    with caplog.at_level(logging.ERROR, "tp_layers"):
        report[0] = Trouble.FAILED
        deadline = time.monotonic() + 20
        while not caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
    assert "a kernel is stopping this GPU: rank 0 failed" in caplog.text


@pytest.mark.parametrize(
    "rows, columns, aligned, tile, programs",
    [
        ((1024,) * 8, 3584, True, (128, 256), 128),  # 896 tiles are 7 waves on 128 as on 130
        ((1024,) * 8, 768, True, (128, 128), 128),  # three full waves beat two of twice the size
        ((8,), 4096, True, (64, 64), 64),
        ((1024,) * 8, 3585, False, (64, 64), 128),
        ((0, 0), 0, True, (64, 64), 1),  # it still has to signal, or to wait
    ],
)
def test_the_tiles_on_an_h100(rows, columns, aligned, tile, programs):
    tiles, started = Machine(ARCHITECTURES["sm_90"], 130).cut(rows, columns, aligned)
    assert ((tiles.m, tiles.n), started) == (tile, programs)


@on_ranks(1)
def test_the_int8_kernels():
    interpret()
    for dtype in DTYPES:
        kernels = codec._checked_triton_kernels(CPU, dtype)
        with np.errstate(all="ignore"):  # the interpreter's arithmetic, on NaN and Inf
            check_kernels(kernels, dtype, widths=(37, 512))
