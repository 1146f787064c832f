"""The native time loop: against the Python loop, against nn.LSTM, and with peers that fail."""

import contextlib
import os
import random
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import SequenceParallelLSTM
from tp_layers.kernels import CommunicationError, RankMismatchError
from tp_layers.kernels.compute import gemm, native
from tp_layers.kernels.lstm import native_loop
from tp_layers.kernels.lstm.backward import through_time
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace
from tp_layers.recipes.verify.layer_cases import check_lstm
from tp_layers.recipes.verify.setting import Setting

from ranks import DIED, on_ranks, run_ranks

pytestmark = pytest.mark.skipif(native.lib is None, reason="no C extension")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


@contextlib.contextmanager
def on_any_cpu(is_faster=True):
    with (
        mock.patch.object(gemm, "is_native_faster", lambda dtype, rows: is_faster),
        mock.patch.object(native_loop, "_votes", {}),
    ):
        yield


def watched(name):
    return mock.patch.object(native.lib, name, wraps=getattr(native.lib, name))


@pytest.fixture(params=["portable", "avx2", "avx512", "avx512_bf16"])
def instruction_set(request):
    best = native.lib.instruction_set()
    if native.lib.instruction_set(request.param) != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    with on_any_cpu():
        yield
    native.lib.instruction_set(best)


def both_passes(seed, dtype, steps, batch, units):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    weight = (torch.randn(4 * units, units + 2) / units**0.5).to(dtype)[:, 2:]
    weight = rng.choice([weight, weight.T.contiguous().T, weight.repeat_interleave(2, 1)[:, ::2]])
    padded = rng.choice([None, torch.rand(steps, batch, 1) < 0.3])
    loop = TimeLoop(weight, None, padded, rng.choice([1, 2]), rng.random() < 0.5)
    h0, c0, dh, dc = torch.randn(4, batch, units).to(dtype)
    projected = torch.randn(steps, batch, 4 * units).to(dtype)
    trace = Trace.around(torch.empty_like(projected), units)
    final_c = loop.forward(projected, h0, c0, trace)
    grads = through_time(loop, trace, torch.randn(steps, batch, units).to(dtype), dh, dc)
    return final_c, *trace, *grads


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_it_equals_the_python_loop_on_any_number_of_threads(instruction_set, dtype):
    threads = torch.get_num_threads()
    shapes = [
        (2, 1, 1),
        (5, 3, 7),
        (4, 13, 33),
        (3, 97, 64),
        (3, 2, 259),
        (2, 25, 131),
        (2, 1, 515),
    ]
    for seed, shape in enumerate(shapes * 2):
        with mock.patch.object(native_loop, "serves", lambda *_: False):
            wanted = both_passes(seed, dtype, *shape)
        with watched("time_loop") as forward, watched("time_loop_grad") as backward:
            got = both_passes(seed, dtype, *shape)
        assert forward.call_count == backward.call_count == 1
        torch.testing.assert_close(got, wanted, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])
        torch.set_num_threads(3)
        try:
            torch.testing.assert_close(both_passes(seed, dtype, *shape), got, rtol=0, atol=0)
        finally:
            torch.set_num_threads(threads)


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(2, 3)
def test_ranks_in_lockstep_equal_nn_lstm(backend):
    for dtype in (torch.float32, torch.bfloat16):
        for hidden, lengths in ((3, None), (37, [7, 1, 4]), (100, None)):
            options = {"num_layers": 2, "bidirectional": True, "route": "units"}
            with on_any_cpu(), watched("time_loop_grad") as backward:
                check_lstm(Setting(backend, dtype), 7, 3, 5, hidden, lengths, **options)
            assert backward.call_count >= 4


@on_ranks(2)
def test_a_late_rank_is_waited_for_and_slots_too_large_take_the_python_loop():
    stock = native.lib.time_loop

    def late(*arguments):
        time.sleep(0.3 * dist.get_rank())
        return stock(*arguments)

    with on_any_cpu(), mock.patch.object(native.lib, "time_loop", side_effect=late) as forward:
        check_lstm(Setting("shm", torch.float32), 5, 3, 5, 8, route="units")
        assert forward.call_count > 1 or dist.get_rank() == 1
        forward.reset_mock()
        check_lstm(Setting("pipeline", torch.float32, chunks=1), 2, 300, 5, 32, route="units")
        assert not forward.called


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(2)
def test_ranks_that_disagree_go_on(backend):
    lstm = SequenceParallelLSTM(3, 8, sequence_parallel=False, route="units", backend=backend)
    with on_any_cpu(), torch.no_grad():
        wanted = lstm(torch.ones(4, 2, 3))
        with pytest.raises(RankMismatchError):
            lstm(torch.ones(4 + dist.get_rank(), 2, 3))
        torch.testing.assert_close(lstm(torch.ones(4, 2, 3)), wanted, rtol=0, atol=0)


@on_ranks(2)
def test_hosts_with_different_cpus_all_take_the_python_loop():
    with on_any_cpu(dist.get_rank() == 0), watched("time_loop") as forward:
        check_lstm(Setting("pipeline", torch.float32), 5, 3, 5, 8, route="units")
    assert not forward.called


def lose_rank_1_in_the_loop(backend):
    lstm = SequenceParallelLSTM(3, 8, sequence_parallel=False, route="units", backend=backend)
    if dist.get_rank() == 1:
        native.lib.time_loop = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with on_any_cpu(), pytest.raises(CommunicationError, match=r"lstm_all_gather_matmul: .*rank 1"):
        lstm(torch.ones(4, 2, 3))


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
def test_a_rank_that_dies_in_the_loop_is_named(backend):
    assert run_ranks(2, lose_rank_1_in_the_loop, fresh=True, backend=backend) == [None, DIED]
