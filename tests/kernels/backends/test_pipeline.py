"""`pipeline`'s routes, and the order of its work."""

import itertools
import os
import socket
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels.backends.pipeline import backend as pipeline
from tp_layers.kernels.backends.pipeline.routes import plan_steps
from tp_layers.kernels.comm import p2p
from tp_layers.kernels.comm.sockets import Sockets
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks


def test_every_rank_gets_all_rows_once_and_every_host_from_outside_once():
    layouts = [*itertools.product("abc", repeat=5), "a" * 8 + "b" * 8, "abcd" * 4, "abcdef"]
    for hosts in layouts:
        ranks = range(len(hosts))
        plans = [plan_steps(hosts, rank) for rank in ranks]
        arrived, crossings = [{rank: None} for rank in ranks], Counter()
        for at, steps in enumerate(zip(*plans, strict=True)):
            sent = [(rank, *hop) for rank in ranks for hop in steps[rank].sends]
            received = [
                (peer, rank, owner) for rank in ranks for peer, owner in steps[rank].receives
            ]
            assert sorted(sent, key=lambda hop: hop[:2]) == sorted(
                received, key=lambda hop: hop[:2]
            )
            (lag,) = {step.lag for step in steps}
            for sender, receiver, owner in sent:
                assert sender == owner or arrived[sender][owner] <= at - lag
                assert owner not in arrived[receiver]
                arrived[receiver][owner] = at
                crossings[owner, hosts[receiver]] += hosts[sender] != hosts[receiver]
        assert all(len(owners) == len(hosts) for owners in arrived)
        assert all(n == (hosts[owner] != host) for (owner, host), n in crossings.items())


def on_hosts(hosts):
    return mock.patch.object(socket, "gethostname", lambda: hosts[dist.get_rank()])


@pytest.mark.parametrize("hosts, workspace", [("aabb", "16"), ("abaa", "0.07"), ("abcb", "0.07")])
@on_ranks(4)
def test_relays_give_the_same_results(hosts, workspace):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = workspace
    at = Setting("pipeline", torch.float64)
    with on_hosts(hosts):
        for op in OPS:
            check_op(at._replace(chunks=2), op, [200, 0, 90, 33], 40, [3, 4, 0, 5])
            check_op(at, op, [2, 1, 2, 3], 4, [3] * 4)
        check_mlp(at, (67, 2, 6), 9)
        check_mlp(at, (67, 2, 6), 9, sequence_parallel=False)
        check_lstm(at, 2, 2, 3, 5)


@on_ranks(4)
def test_each_byte_is_sent_once_and_crosses_the_network_once():
    at, hosts, rank = Setting("pipeline", chunks=3), "aabb", dist.get_rank()
    with on_hosts(hosts):
        check_op(at, OPS[0], [1] * 4, 1, [1] * 4)
    for op in ("all_gather_matmul", "matmul_reduce_scatter"):
        with mock.patch.object(Wire, "post", autospec=True, side_effect=Wire.post) as post:
            check_op(at, op, [100] * 4, 20, [8] * 4)
        sends = [message for call in post.call_args_list for message in call.args[2]]
        assert sum(tensor.numel() for _, tensor in sends) == 3 * 100 * 20
        assert sum(t.numel() for peer, t in sends if hosts[peer] != hosts[rank]) == 100 * 20


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
@on_ranks(3)
def test_the_accelerators_schedule_is_right_and_cannot_deadlock_nccl(hosts):
    with (
        on_hosts(hosts),
        mock.patch.object(pipeline, "_SOCKETS", pipeline._ACCELERATOR),
        mock.patch.object(Wire, "open_sockets"),
        mock.patch.object(p2p, "_posts_peer_by_peer", lambda on_cpu: False),
        mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post,
    ):
        for op in OPS:
            check_op(Setting("pipeline", chunks=4), op, [9, 0, 2], 5, [3, 4, 5])
    own = [
        [(p.op.__name__, p.group_peer, p.tensor.numel()) for p in call.args[0]]
        for call in post.call_args_list
    ]
    queues = [None] * 3
    dist.all_gather_object(queues, own)
    # NCCL runs a rank's batches in order, and ends one only when its peers have posted theirs.
    while any(queues):
        heads = [queue[0] if queue else [] for queue in queues]
        matched = [
            (rank, peer, size)
            for rank, head in enumerate(heads)
            for kind, peer, size in head
            if kind == "isend" and ("irecv", rank, size) in heads[peer]
        ]
        assert matched, f"deadlock: {heads}"
        rank, peer, size = matched[0]
        heads[rank].remove(("isend", peer, size))
        heads[peer].remove(("irecv", rank, size))
        queues = [[batch for batch in queue if batch] for queue in queues]


@on_ranks(3)
def test_a_piece_is_multiplied_without_waiting_for_the_next():
    events, wait, multiply = [], Sockets._finish, Weight.multiply
    check_op(at := Setting("pipeline", chunks=1), OPS[0], [40] * 3, 4, [4] * 3)
    with (
        mock.patch.object(Sockets, "_finish", lambda *a: events.append("wait") or wait(*a)),
        mock.patch.object(Weight, "multiply", lambda *a: events.append("GEMM") or multiply(*a)),
    ):
        check_op(at, OPS[0], [40] * 3, 4, [4] * 3)
    assert events == ["GEMM", "wait", "GEMM", "wait", "GEMM"]


@on_ranks(2)
def test_a_slow_gemm_never_sees_its_piece_overwritten():
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.07"
    multiply = Weight.multiply
    with mock.patch.object(Weight, "multiply", lambda *a: time.sleep(0.01) or multiply(*a)):
        for op in OPS:
            check_op(Setting("pipeline"), op, [500, 500], 40, [4, 4])
