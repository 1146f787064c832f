"""Ranks that die, stall, disagree or pass nonsense. Every one ends in a prompt, clear error."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import ColumnParallelLinear, stats
from tp_layers.kernels import CommunicationError, RankMismatchError, coc_ops
from tp_layers.kernels.compute import gemm
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import DIED, on_ranks, run_ranks

transports = pytest.mark.parametrize("backend", ["shm", "pipeline"])


def call(backend, op="matmul_reduce_scatter", rows=300, width=8, dtype=torch.float32, chunks=None):
    size = dist.get_world_size()
    check_op(Setting(backend, dtype, chunks=chunks), op, [rows] * size, width, [8] * size)


def apart_unless_on_shm(backend):
    """As ranks on several hosts, which share no memory."""
    if backend != "shm":
        os.environ["TP_LAYERS_SHM_DIR"] = "/missing"


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def lose_rank_1(backend, when):
    apart_unless_on_shm(backend)
    if when != "before the first call":
        call(backend)
    if when == "leaving a child" and os.fork() == 0:  # as a data loader's worker would
        time.sleep(4)
        os._exit(0)
    if dist.get_rank() == 1:
        if when == "in the middle":
            with mock.patch.object(gemm.Weight, "multiply", die):
                call(backend)
        os._exit(0) if when == "exiting" else die()
    start = time.monotonic()
    with pytest.raises(CommunicationError, match=r"matmul_reduce_scatter: .*rank 1"):
        call(backend)
    assert time.monotonic() - start < 2
    with pytest.raises(CommunicationError, match="failed earlier"):
        call(backend)


@pytest.mark.parametrize(
    "backend, when",
    [
        *(
            (b, when)
            for b in ("shm", "pipeline")
            for when in ("before the first call", "exiting", "in the middle")
        ),
        ("shm", "leaving a child"),
        ("pipeline", "leaving a child"),
    ],
)
def test_a_dead_rank_is_named(backend, when):
    assert run_ranks(3, lose_rank_1, fresh=True, backend=backend, when=when) == [None, DIED, None]


def lose_rank_1_which_only_rank_0_notices_at_once(flag, transport):
    apart_unless_on_shm("pipeline")
    os.environ["GLOO_DEVICE_TRANSPORT"] = transport  # any but TCP keeps the data on gloo
    call("pipeline")
    if dist.get_rank() == 1:
        time.sleep(0.2)  # rank 2 has posted to everyone by now, and waits for rank 0 first
        die()
    time.sleep(0.5 * (dist.get_rank() == 0))
    with pytest.raises(CommunicationError, match="lost the connection to rank 1"):
        call("pipeline")
    if dist.get_rank() == 2:
        flag.touch()
    time.sleep(1)  # rank 0 stays alive, so its exit cannot be what wakes rank 2
    return flag.exists()


@pytest.mark.parametrize("transport", ["TCP", "TCP_TLS"])
def test_a_rank_that_sees_a_death_first_does_not_strand_the_others(tmp_path, transport):
    body, flag = lose_rank_1_which_only_rank_0_notices_at_once, tmp_path / "woken"
    assert run_ranks(3, body, fresh=True, flag=flag, transport=transport) == [True, DIED, True]


@on_ranks(2, fresh=True)
def test_a_collective_of_the_group_times_out_too():
    call("plain", "matmul_all_reduce")
    os.environ["TP_LAYERS_TIMEOUT"] = "0.5"
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=r"timed out after 0\.5 s waiting for rank 1"):
            call("plain", "matmul_all_reduce")


def lose_rank_1_in_a_collective():
    call("plain", "all_gather_matmul")
    if dist.get_rank() == 1:
        die()
    with pytest.raises(CommunicationError, match=r"all_gather_matmul: .*rank 1"):
        call("plain", "all_gather_matmul")


def test_a_collective_of_the_group_ends_when_a_rank_dies():
    assert run_ranks(3, lose_rank_1_in_a_collective, fresh=True) == [None, DIED, None]


@transports
@pytest.mark.parametrize("first_call", [True, False])
@on_ranks(2, fresh=True)
def test_an_absent_rank_times_out(backend, first_call):
    if not first_call:
        call(backend)
    os.environ["TP_LAYERS_TIMEOUT"] = "0.5"
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=r"timed out after 0\.5 s waiting for rank 1"):
            call(backend)


@on_ranks(2, fresh=True)
def test_the_default_timeout_is_the_groups():
    at = Setting(group=dist.new_group(timeout=dist.default_pg_timeout / 1800 * 2))
    check_op(at, OPS[0], [1, 1], 1, [1, 1])
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match="timed out after 2 s waiting for rank 1"):
            check_op(at, OPS[0], [1, 1], 1, [1, 1])
    dist.barrier()


@transports
@on_ranks(2)
def test_waiting_for_a_slow_rank_is_no_error_and_burns_no_core(backend):
    call(backend)
    time.sleep(1.5 * dist.get_rank())
    before = time.process_time()
    call(backend)
    assert time.process_time() - before < 0.3


@pytest.mark.parametrize(
    "backend, op", [*((b, OPS[2]) for b in ("shm", "pipeline", "reference")), ("plain", OPS[3])]
)
@on_ranks(2, fresh=True)
def test_ctrl_c_interrupts_a_wait(backend, op):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    call(backend)
    if dist.get_rank() == 0:
        # The timer's thread can run only if the wait has let go of the GIL.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            call(backend, op)
        with pytest.raises(CommunicationError, match="failed earlier: KeyboardInterrupt"):
            call(backend)


@pytest.mark.parametrize("backend", ["shm", "pipeline", "plain", "reference"])
@on_ranks(3)
def test_disagreement_shows_both_sides_and_the_group_goes_on(backend):
    apart_unless_on_shm(backend)
    for odd, theirs, ours in [
        ({"op": "all_gather_matmul"}, "all_gather_matmul", "matmul_reduce_scatter"),
        ({"dtype": torch.float16}, "float16", "float32"),
        ({"rows": 200_000}, "200000", "300"),
        ({"width": 9}, "width=9", "width=8"),
        ({"chunks": 2}, "chunks=2", "chunks=auto"),
    ]:
        with pytest.raises(RankMismatchError) as error:
            call(backend, **(odd if dist.get_rank() == 1 else {}))
        assert (
            theirs in str(error.value) and ours in str(error.value) and "rank 1" in str(error.value)
        )
        call(backend)


@pytest.mark.parametrize("name, value", [("BACKEND", "pipeline"), ("WORKSPACE_MB", "3")])
@on_ranks(2)
def test_different_environments_are_caught_at_the_first_call(name, value):
    if dist.get_rank() == 1:
        os.environ[f"TP_LAYERS_{name}"] = value
    with pytest.raises(RankMismatchError, match=f"rank 0: .*backend.*\n.*rank 1: .*{value}"):
        call(None)


@on_ranks(2, fresh=True)
def test_a_failure_while_setting_up_reaches_the_others(tmp_path):
    if dist.get_rank() == 1:
        os.environ["TP_LAYERS_WORKSPACE_MB"] = "16M"
    with pytest.raises(ValueError if dist.get_rank() else CommunicationError, match="got '16M'"):
        call(None)
    while dist.get_rank() == 1 and not (tmp_path / "told").exists():  # its exit is not the cause
        time.sleep(0.01)
    (tmp_path / "told").touch()


def bad_arguments():
    memory = torch.ones(40)
    good = {
        "input1": memory[:12].view(4, 3),
        "input2": torch.ones(3, 5),
        "output": torch.ones(2, 5),
    }
    for change, message in [
        ({"input1": torch.ones(4, 3, 1)}, "input1 must have 2 dimensions"),
        ({"input1": [[1.0]]}, "input1 must be a tensor"),
        ({"input1": torch.ones(4, 3).long()}, "input1 must be fp16, bf16, fp32 or fp64"),
        ({"input2": torch.ones(7, 5)}, r"input2 must have shape \[3, n\]"),
        ({"input2": torch.ones(3, 5).double()}, "input2 must have dtype torch.float32"),
        ({"input2": torch.ones(3, 5, device="meta")}, "input2 must be on device cpu"),
        ({"output": torch.ones(4, 5)}, r"output must have shape \[2, 5\]"),
        ({"output": memory[8:18].view(2, 5)}, "output overlaps input1"),
        ({"output": torch.ones(1, 5).expand(2, 5)}, "output must not be an expanded tensor"),
        ({"bias": torch.ones(4)}, r"bias must have shape \[5\] or \[1, 5\]"),
        ({"chunks": 0}, "chunks must be a positive integer"),
        ({"splits": [1, 2]}, "splits must be 2 row counts"),
    ]:
        yield good, good | change, message


@pytest.mark.parametrize("backend", ["shm", "pipeline", "reference"])
@on_ranks(2)
def test_one_ranks_bad_argument_reaches_the_others(backend):
    apart_unless_on_shm(backend)
    for good, bad, message in bad_arguments():
        own_fault = dist.get_rank() == 1
        with pytest.raises(
            (TypeError, ValueError) if own_fault else RankMismatchError, match=message
        ):
            coc_ops.matmul_reduce_scatter(**bad if own_fault else good, backend=backend)
        assert (coc_ops.matmul_reduce_scatter(**good, backend=backend) == 6).all()


@transports
@on_ranks(2)
def test_the_group_survives_bad_arguments_on_all_ranks(backend):
    os.environ["TP_LAYERS_BACKEND"] = backend
    for _, bad, message in bad_arguments():
        with pytest.raises((TypeError, ValueError), match=message):
            coc_ops.matmul_reduce_scatter(**bad, backend=backend)
    call(backend)


@on_ranks(2)
def test_a_peer_that_goes_to_another_backend_is_a_mismatch_on_shm():
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    call(None)
    for odd in ({"backend": "pipeline"}, {"backend": None, "rows": 1, "width": 8192}):
        with pytest.raises(RankMismatchError, match=r"backend pipeline|width=8192"):
            call(**odd if dist.get_rank() else {"backend": None})
        call(None)


def test_the_two_outputs_may_not_overlap():
    square, out = torch.ones(3, 3), torch.ones(3, 3)
    with pytest.raises(ValueError, match="overlaps comm_output"):
        coc_ops.all_gather_matmul_v2(square, square, out, out.T)


@pytest.mark.parametrize("backend", ["shm", "pipeline", "plain"])
@on_ranks(3, fresh=True)
def test_an_exception_in_the_middle_of_a_call_reaches_the_others(backend):
    apart_unless_on_shm(backend)
    call(backend)
    if dist.get_rank() == 1:
        with (
            mock.patch.object(gemm.Weight, "multiply", side_effect=MemoryError("no room")),
            pytest.raises(MemoryError),
        ):
            call(backend)
    else:
        with pytest.raises(CommunicationError, match="rank 1 failed: MemoryError: no room"):
            call(backend)


@pytest.mark.parametrize("name, value", [("BACKEND", "smh"), ("CHUNKS", "0"), ("CHUNKS", "two")])
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(f"TP_LAYERS_{name}", value)
    with pytest.raises(ValueError, match=f"'{value}'"):
        coc_ops.matmul_all_reduce(torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 1))


@transports
@on_ranks(2, fresh=True)
def test_a_signal_handler_cannot_start_a_call_within_a_call(backend):
    layer, errors = ColumnParallelLinear(4, 4), []

    def handler(*_):
        stats()
        for nested in (layer.to_linear, lambda: layer(torch.ones(2, 5))):
            try:
                nested()
            except (RuntimeError, ValueError) as error:
                errors.append(str(error))

    call(backend)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        time.sleep(1)
    call(backend)
    if dist.get_rank() == 0:
        assert "in the middle of another call" in errors[0] and "must have shape" in errors[1]
    assert layer.to_linear().weight.shape == (4, 4)
