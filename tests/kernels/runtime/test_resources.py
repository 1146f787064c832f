"""Shared memory that is scarce or missing, and all that a group could leak."""

import ctypes
import gc
import os
import random
import signal
import stat
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import CommunicationError, FallbackWarning, coc_ops
from tp_layers.kernels.runtime.group import group_of
from tp_layers.kernels.stats import busiest_backend, stats
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from open_transfers import KINDS, Transfer
from ranks import DIED, on_ranks, run_ranks, slow


def work_in(folders):
    os.environ["TP_LAYERS_SHM_DIR"] = str(folders[dist.get_rank()])
    size, before = dist.get_world_size(), stats()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", FallbackWarning)
        for op in OPS:
            check_op(Setting(), op, [1000] * size, 512, [4] * size)
    return busiest_backend(before), [str(w.message) for w in seen if w.category is FallbackWarning]


@pytest.mark.parametrize(
    "ranks, size", [pytest.param(8, "64m", marks=pytest.mark.stress), (2, "1m")]
)
def test_a_small_file_system_gives_a_smaller_workspace(tmpfs, ranks, size):
    folders = [tmpfs(f"size={size}")] * ranks
    assert run_ranks(ranks, work_in, fresh=True, folders=folders) == [("shm", [])] * ranks


@pytest.mark.parametrize(
    "options, cause", [("size=8k", "no room"), ("ro", "not writable"), (None, "not shared")]
)
def test_an_unusable_one_moves_all_ranks_to_pipeline(
    tmpfs, tmp_path, tmp_path_factory, options, cause
):
    folders = (
        [tmpfs(options)] * 3 if options else [tmp_path, tmp_path, tmp_path_factory.mktemp("other")]
    )
    for backend, (warning,) in run_ranks(3, work_in, folders=folders):
        assert backend == "pipeline" and cause in warning
    assert not list(tmp_path.iterdir())


def segments():
    links = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return {os.readlink(link): link.stat() for link in links if "/tp-layers-" in os.readlink(link)}


def work_and_die(folder):
    work_in([folder] * 2)
    ours = {name: status for name, status in segments().items() if str(folder) in name}
    for name, status in ours.items():
        assert name.endswith("(deleted)") and stat.S_IMODE(status.st_mode) == 0o600
    assert sorted(status.st_size for status in ours.values()) == [2 * 16384, 2 * 16 * 2**20]
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def test_killing_every_rank_leaves_nothing(tmp_path):
    orphan = tmp_path / f"tp-layers-{'0' * 32}"  # of a job that was killed while opening it
    orphan.touch()
    os.utime(orphan, (0, 0))
    assert run_ranks(2, work_and_die, folder=tmp_path) == [DIED, DIED]
    assert not list(tmp_path.iterdir())


@on_ranks(2)
def test_groups_come_and_go_without_a_leak(stress):
    def cycle(count):
        for index in range(count):
            group = dist.new_group()
            check_op(
                Setting(("shm", "pipeline")[index % 2], group=group),
                OPS[index % 3],
                [2, 2],
                3,
                [4, 4],
            )
            dist.barrier()
            dist.destroy_process_group(group)
        del group
        gc.collect()
        time.sleep(0.3)
        process = psutil.Process()
        return (
            process.num_fds(),
            process.num_threads(),
            sum("tp-layers" in m.path for m in process.memory_maps()),
        )

    assert cycle(4) == cycle(200 if stress else 40)


@on_ranks(2)
def test_a_data_loader_that_forks():
    for batch in torch.utils.data.DataLoader(
        range(4), num_workers=2, multiprocessing_context="fork"
    ):
        check_op(Setting(), OPS[batch.item()], [3, 3], 4, [5, 5])
    if (child := os.fork()) == 0:
        try:
            coc_ops.matmul_all_reduce(*torch.ones(3, 1, 1))
        except CommunicationError as error:
            os._exit(7 * ("forked child" in str(error)))
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    check_op(Setting(), OPS[0], [3, 3], 4, [5, 5])


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(2)
def test_threads(backend):
    def work(group):
        for seed, op in enumerate(OPS * 15):
            check_op(Setting(backend, group=group), op, [300, 280], 40, [50, 50], seed=seed)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, [dist.new_group(), dist.new_group()]))
        # One group from two threads in turn, as when autograd has a thread of its own.
        check_mlp(
            Setting(backend), (4, 3), 5, call=lambda model, x: threads.submit(model, x).result()
        )
    assert threading.active_count() <= 1 + 3 * 2  # at most two for each group


@on_ranks(2)
def test_threads_may_set_their_groups_up_in_any_order():
    def work(index):
        time.sleep(0.2 * (index == dist.get_rank()))
        return wires[index].hosts

    wires = [group_of(dist.new_group()).communicator.wire for _ in range(2)]
    os.environ["TP_LAYERS_TIMEOUT"] = "20"
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, range(2))) == [[0, 0]] * 2


def peak_growth(action):
    def kilobytes(key):
        return int(Path("/proc/self/status").read_text().split(key)[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS:")
    action()
    return 1024 * (kilobytes("VmHWM:") - before)


@pytest.mark.parametrize("backend", ["shm", "pipeline"])
@on_ranks(2)
def test_a_large_call_streams_through_the_workspace(backend):
    rows, wide = 1 << 17, 512  # 256 MiB would be a whole temporary
    thin, weight, shard = torch.ones(rows, 8), torch.ones(8, wide), torch.ones(rows // 2, wide)
    for call in (
        lambda: coc_ops.all_gather_matmul(shard, weight, thin, backend=backend),
        lambda: coc_ops.matmul_reduce_scatter(thin, weight, shard, backend=backend),
    ):
        assert peak_growth(call) < 48 << 20
    assert (thin == wide).all() and (shard == 16 * wide).all()


def test_int8_weights_are_never_widened_whole():
    a, weight, out = (
        torch.ones(2, 4096).half(),
        torch.ones(4096, 8192, dtype=torch.int8),
        torch.ones(2, 8192).half(),
    )
    assert (
        peak_growth(lambda: coc_ops.matmul_all_reduce(a, weight, out, antiquant_scale=a[0, :1]))
        < 16 << 20
    )
    assert (out == 4096).all()


@pytest.mark.stress
@pytest.mark.skipif(psutil.virtual_memory().available < 14 << 30, reason="needs 14 GiB")
@on_ranks(2, fresh=True)
def test_more_than_2_to_the_31_elements():
    rows, n = (1 << 19) + 2, 4096
    column = (torch.arange(rows) % 127).bfloat16()[:, None]
    out = torch.empty(rows, n, dtype=torch.bfloat16)
    coc_ops.all_gather_matmul(column.chunk(2)[dist.get_rank()], column.new_ones(1, n), out)
    assert torch.equal(out[:, -1:], column)
    total = torch.empty(rows // 2, 1, dtype=torch.bfloat16)
    coc_ops.matmul_reduce_scatter(out, column.new_full((n, 1), 1 / n), total)
    assert torch.equal(total, 2 * column.chunk(2)[dist.get_rank()])


def soak(calls):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    size, shared, own = dist.get_world_size(), random.Random(0), random.Random(dist.get_rank())
    started = []
    for seed in range(calls):
        dtype = shared.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
        backend = shared.choices(["shm", "pipeline", "plain"], [85, 12, 3])[0]
        at = Setting(backend, dtype, chunks=shared.choice([None, None, 2, 3]))
        longest = shared.choice([3, 20, 20, 300])
        splits, local = ([shared.randint(0, n) for _ in range(size)] for n in (longest, 12))
        if own.random() < 0.03:
            time.sleep(own.random() / 300)  # on both sides of where a waiter falls asleep
        if shared.random() < 0.3:  # it stays open through this rank's next few calls
            group = group_of(None, backend, at.chunks)
            started.append(Transfer(group, shared.choice(KINDS), splits, 8, seed))
        else:
            check_op(at, shared.choice(OPS), splits, shared.randint(0, 48), local, seed=seed)
        while started and (own.random() < 0.2 or len(started) > 40 or seed == calls - 1):
            started.pop(own.randrange(len(started))).check()
    return calls


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ranks", [3, slow(4)])
def test_soak(ranks, stress):
    calls = 100_000 if stress else 1000
    assert run_ranks(ranks, soak, timeout=3600, calls=calls) == [calls] * ranks
