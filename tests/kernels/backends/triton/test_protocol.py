"""Every interleaving of three ranks through the protocol of `triton`.

The traces are recorded from the real kernels and the real code for GPUs, down to the words that
each program reads and writes, so the model cannot drift from the code.
"""

import copy
import os

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import coc_ops
from tp_layers.kernels.comm.symmetric_memory import ALLOW_SHARED_GPU
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from gpu_stand_ins import Stream, stand_in_gpu
from interleavings import Copy, Count, Kernel, Signal, StreamWait, Wait, find_fault
from ranks import run_ranks
from triton_ranks import interpret, needs_triton, opened

pytestmark = needs_triton
AT = Setting("triton", torch.float16)


def record():
    interpret()
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.06"
    with stand_in_gpu(opened) as (gpu, _):
        for op in OPS:
            check_op(AT, op, [18, 0, 3], 5, [17, 0, 4])
            check_op(AT._replace(chunks=3), op, [3, 5, 2], 20, [3, 3, 3])
        check_mlp(AT, (7, 1, 20), 9)
        check_mlp(AT._replace(chunks=2), (7, 1, 4), 9)
        with gpu.stream(Stream(gpu, "another")):
            check_op(AT, OPS[0], [2, 2, 2], 4, [4, 4, 4])
        check_op(AT, OPS[2], [2, 2, 2], 4, [4, 4, 4])
        replay_between_calls(gpu)
    return gpu.trace


def replay_between_calls(gpu):
    """A graph of one round takes the same half at every replay, whichever came before."""
    rank = dist.get_rank()
    shard, whole, total = (torch.zeros(rows, 4).half() for rows in (2, 6, 2))
    identity = torch.eye(4).half()
    with gpu.capture() as gather:
        coc_ops.all_gather_matmul(shard, identity, whole, backend="triton")
    with gpu.capture() as all_reduce:
        coc_ops.matmul_all_reduce(shard, identity, total, backend="triton")
    assert not whole.any()
    for step, replay in enumerate([gather, gather, all_reduce, all_reduce, None, all_reduce], 1):
        shard.fill_(10 * step + rank)
        if replay is None:
            check_op(AT, OPS[0], [1, 2, 3], 4, [4, 4, 4])
            continue
        replay()
        if replay is gather:
            assert whole[::2, 0].tolist() == [10 * step + peer for peer in range(3)]
        else:
            assert (total == 30 * step + 3).all()


@pytest.fixture(scope="module")
def recorded():
    return run_ranks(3, record, fresh=True)


@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_no_interleaving_goes_wrong(recorded, one_at_a_time):
    assert find_fault(recorded, one_at_a_time) is None


def test_the_copies_run_beside_the_kernels(recorded):
    streams = {(type(launch), launch.stream) for launch in recorded[0]}
    assert {stream for kind, stream in streams if kind is Copy} >= {"side 0", "side 1"}
    assert {stream for kind, stream in streams if kind is Kernel} == {"main", "another"}


def streams_on_a_shared_gpu():
    interpret()
    os.environ[ALLOW_SHARED_GPU] = "1"
    with stand_in_gpu(opened) as (gpu, _):
        check_op(AT, OPS[0], [2, 2], 4, [4, 4])
    return {launch.stream for launch in gpu.trace}


def test_on_a_shared_gpu_the_copies_finish_before_the_kernel():
    assert run_ranks(2, streams_on_a_shared_gpu, fresh=True) == [{"main"}] * 2


def test_this_ranks_rows_go_first_and_a_tile_waits_for_its_own_rows_only(recorded):
    gather = next(k for k in recorded[2] if getattr(k, "name", "") == "gather_matmul_kernel")
    waits = [action for action in gather.programs[0] if isinstance(action, Wait)]
    first_flag = min(min(wait.words) for wait in waits)
    assert [{word - first_flag for word in wait.words} for wait in waits] == [{2}, {0}, {1}]


def without(kind, kernel):
    def plant(trace):
        for launch in trace:
            for program in launch.programs if kernel in getattr(launch, "name", "") else ():
                program[:] = [action for action in program if not isinstance(action, kind)]
        return trace

    return plant


def is_flag(launch):
    return isinstance(launch, Copy) and isinstance(launch.programs[0][1], Signal)


def flag_before_its_rows(trace):
    at = next(index for index, launch in enumerate(trace) if is_flag(launch))
    return [*trace[: at - 1], trace[at], trace[at - 1], *trace[at + 1 :]]


def without_stream_waits(stream, waits_for):
    return lambda trace: [launch for launch in trace if launch != StreamWait(stream, waits_for)]


def copies_after_the_gemm(trace):
    forked = trace.index(StreamWait("side 1", "main")) + 1
    gemm = next(i for i in range(forked, len(trace)) if isinstance(trace[i], Kernel))
    return [*trace[:forked], trace[gemm], *trace[forked:gemm], *trace[gemm + 1 :]]


@pytest.mark.stress
@pytest.mark.parametrize(
    "plant, one_at_a_time, fault",
    [
        (without(Wait, "begin_round"), False, "race"),  # a fast rank overwrites a slow one's half
        (without(Wait, "gather_matmul"), False, "race"),
        (without(Wait, "wait_for_rows"), False, "race"),
        (without(Wait, "sum_terms"), False, "race"),
        (without(Wait, "collect_rows"), False, "race"),
        (without(Count, "matmul_scatter"), False, "race"),
        (without(Signal, "matmul_scatter"), False, "deadlock"),
        (flag_before_its_rows, False, "race"),
        (without_stream_waits("main", "side 0"), False, "race"),
        (without_stream_waits("side 1", "main"), False, "race"),
        (without_stream_waits("another", "main"), False, "race"),
        (copies_after_the_gemm, True, "deadlock"),
    ],
)
def test_planted_bugs_are_found(recorded, plant, one_at_a_time, fault):
    traces = [plant(trace) for trace in copy.deepcopy(recorded)]
    assert fault in find_fault(traces, one_at_a_time)
