"""Several transfers under way at once, and every fault that can strike between start and wait."""

import os
import random
import signal
import socket
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import CommunicationError, RankMismatchError, coc_ops, layer_ops, transfers
from tp_layers.kernels.comm import sockets
from tp_layers.kernels.runtime import open_transfers
from tp_layers.kernels.runtime.group import group_of

from open_transfers import KINDS, Transfer, interleave
from ranks import DIED, on_ranks, run_ranks

# A backend, and what carries the descriptions of its calls.
LINKS = [("shm", "board"), ("pipeline", "sockets"), ("pipeline", "board"), ("plain", "sockets")]
every_link = pytest.mark.parametrize("link", LINKS, ids="-".join)


def connected(link):
    """A group that has made a call."""
    backend, agreement = link
    if agreement != "board":
        os.environ["TP_LAYERS_SHM_DIR"] = "/missing"
    if agreement == "gloo":
        os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"  # only we read it: the group exists
    group = group_of(None, backend)
    start(group).check()
    return group


def start(group, kind="gather", rows=40, **options):
    return Transfer(group, kind, [rows] * group.size, **options)


@pytest.mark.parametrize(
    "hosts, agreement", [("aa", "board"), ("ab", "gloo"), ("aab", "sockets"), ("aaa", "board")]
)
def test_ranks_may_wait_in_any_order(hosts, agreement):
    run_ranks(len(hosts), wait_in_any_order, hosts=hosts, agreement=agreement)


def wait_in_any_order(hosts, agreement):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.25"
    backends = ["pipeline", "plain", "reference"] + ["shm"] * 2 * (agreement == "board")
    with mock.patch.object(socket, "gethostname", lambda: hosts[dist.get_rank()]):
        connected(("pipeline", agreement))
        options = [(None, None), (None, None), (2, None), (None, "int8"), (3, "int8")]
        groups = [group_of(None, backend, *option) for backend in backends for option in options]
        interleave(groups, 200, random.Random(0), random.Random(dist.get_rank()), longest=700)


@pytest.mark.parametrize("link", LINKS[:3], ids="-".join)
@on_ranks(2)
def test_a_start_does_not_wait_for_a_late_rank(link, tmp_path):
    group = connected(link)
    while group.rank == 1 and not (tmp_path / "started").exists():
        time.sleep(0.01)
    started = [start(group, kind) for kind in KINDS if kind != "pieces"]
    (tmp_path / "started").touch()
    for transfer in started:
        transfer.check()


@pytest.mark.parametrize("link", LINKS[1:], ids="-".join)
@on_ranks(2)
def test_data_arrives_while_nobody_waits(link):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "256"
    group = connected(link)
    started = [start(group, kind, rows=40_000) for kind in ("gather", "all_to_all")]
    deadline = time.monotonic() + 60
    # The last bytes may stay in the kernel's buffer, since a wait finds them there at once.
    while sum(4 * transfer.out.isnan().sum() for transfer in started) > sockets._BUFFERED_BYTES:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    for transfer in started:
        transfer.check()


def resident_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@pytest.mark.parametrize("link", [LINKS[0], LINKS[1], LINKS[3]], ids="-".join)
@on_ranks(2)
def test_open_transfers_stay_within_the_workspace(link):
    group, terms, outs = connected(link), torch.ones(1024, 512), torch.zeros(40, 512, 512)
    before = resident_bytes()
    started = [transfers.start_reduce_scatter(group, terms, out, [512, 512]) for out in outs]
    assert resident_bytes() - before < 32 << 20  # their terms are 80 MiB
    for pending in started:
        pending.wait()
    assert (outs == 2).all()


@pytest.mark.parametrize("link", [*LINKS, ("pipeline", "gloo")], ids="-".join)
@on_ranks(3)
def test_a_disagreement_drops_that_transfer_and_later_ones_on_all_ranks(link):
    group = connected(link)
    for odd in ({"rows": 900}, {"kind": "reduce_scatter"}):
        earlier, later = start(group, "pieces", rows=3000), []
        with pytest.raises(RankMismatchError, match="rank 1"):
            later.append(start(group, **odd if group.rank == 1 else {}))
            later.append(start(group))
            later[-1].check()
        for transfer in later[:-1]:
            with pytest.raises(RankMismatchError):
                transfer.check()
        dropped = [transfer.out.clone() for transfer in later]
        start(group, seed=1).check()
        earlier.check()
        for transfer, out in zip(later, dropped, strict=True):  # nothing has written there since
            torch.testing.assert_close(transfer.out, out, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("link", LINKS[:2], ids="-".join)
@on_ranks(2)
def test_ranks_that_got_unequally_far_past_a_disagreement_do_not_go_on(link):
    group = connected(link)
    started = [start(group, rows=40 + group.rank)]
    if group.rank == 1:
        started.append(start(group))  # rank 0's next call would pair with the one after this
    with pytest.raises(RankMismatchError):
        started[0].check()
    with pytest.raises(CommunicationError, match="unequally many transfers"):
        start(group)


@pytest.mark.parametrize("link", LINKS[:2], ids="-".join)
@on_ranks(2)
def test_a_dropped_backward_pass_adds_nothing_to_the_gradient(link):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    group, main_grad = connected(link), torch.zeros(8, 64)
    for rows, kept in ((4000, False), (4, False), (4, True)):
        splits = [rows + group.rank] * 2
        dy, x = torch.ones(sum(splits), 8), torch.ones(splits[0] * (1 + kept), 64)
        with pytest.raises(RankMismatchError):
            options = True, kept, splits, 0, group.name
            layer_ops.column_backward(dy, torch.ones(8, 64), x, main_grad, *options)
    assert not main_grad.any()


@every_link
@on_ranks(2)
def test_a_refusal_leaves_earlier_transfers_whole(link):
    group = connected(link)
    earlier = start(group, "reduce_scatter", rows=5000)
    ones = torch.ones(2, 2)
    with pytest.raises(ValueError if group.rank else RankMismatchError, match="output must have"):
        coc_ops.matmul_all_reduce(ones, ones, torch.ones(2 + group.rank, 2), backend=link[0])
    if group.rank:
        earlier.check()
    start(group, seed=1).check()
    earlier.check()


def lose_rank_1(link):
    group = connected(link)
    earlier = start(group)
    if group.rank == 1:
        earlier.check()
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    started = [earlier]
    with pytest.raises(CommunicationError, match="rank 1"):
        started += [start(group), start(group, "reduce_scatter")]
        started[-1].check()
    with pytest.raises(CommunicationError, match=r"failed earlier.*rank 1"):
        started[0].check()


@every_link
def test_a_dead_rank_ends_all_open_transfers(link):
    assert run_ranks(3, lose_rank_1, fresh=True, link=link) == [None, DIED, None]


@every_link
@on_ranks(2)
def test_a_late_rank_times_out(link):
    group = connected(link)
    os.environ["TP_LAYERS_TIMEOUT"] = "0.3"
    if group.rank == 0:
        with pytest.raises(CommunicationError, match=r"timed out after 0\.3 s waiting for rank 1"):
            started = [start(group), start(group)]
            started[1].check()


@every_link
@on_ranks(2, fresh=True)
def test_ctrl_c_in_a_wait_reaches_the_peers(link, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = connected(link)
    earlier = start(group)
    if group.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            start(group).check()
        with pytest.raises(CommunicationError, match="failed earlier: KeyboardInterrupt"):
            earlier.check()
    dist.barrier()
    if group.rank == 1:
        with pytest.raises(CommunicationError, match="rank 0 failed: KeyboardInterrupt"):
            for _ in range(2):
                start(group).check()
    while group.rank == 0 and not (tmp_path / "told").exists():  # its exit must not be the cause
        time.sleep(0.01)
    (tmp_path / "told").touch()


@every_link
@pytest.mark.parametrize("exception", [MemoryError, KeyboardInterrupt])
@on_ranks(2)
def test_an_exception_between_start_and_wait_is_named_at_the_next_call(link, exception):
    def step():
        transfer = start(group)
        if group.rank == 1:
            raise exception
        transfer.check()

    group = connected(link)
    try:
        step()
    except exception:
        assert group.rank == 1
    dist.barrier()
    who = "rank 1 failed: .*" if group.rank == 0 else ""
    with pytest.raises(CommunicationError, match=f"{who}an earlier all_gather.* never waited for"):
        start(group).check()


@on_ranks(2)
def test_transfers_that_are_kept_but_never_waited_for_do_not_pile_up():
    group, kept = connected(LINKS[0]), []
    with pytest.raises(CommunicationError, match="never waited for"):
        while True:
            kept.append(start(group, rows=1))
    assert len(kept) == open_transfers.MOST_OPEN
