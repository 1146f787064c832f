import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers import SequenceParallelLSTM
from tp_layers.kernels import CommunicationError, FallbackWarning, RankMismatchError
from tp_layers.kernels.comm.sockets import Sockets
from tp_layers.kernels.runtime.group import group_of
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.setting import Setting

from ranks import on_ranks

OPTIONS = {"sequence_parallel": False, "route": "units", "backend": "pipeline"}


@on_ranks(3)
def test_messages_larger_than_the_buffers_pass_in_order_and_may_be_awaited_in_any():
    wire = group_of(None).communicator.wire
    sockets, posted = Sockets(wire), []
    for size in (3_000_000, 0, 5):
        sends = [(peer, torch.arange(size) + wire.rank) for peer in wire.peers]
        receives = [(peer, torch.empty(size, dtype=torch.int64)) for peer in wire.peers]
        posted.append((sockets.post("a test", sends, receives), receives))
    for transfer, receives in posted[:: 1 if wire.rank else -1]:
        transfer.wait()
        for peer, tensor in receives:
            assert torch.equal(tensor, torch.arange(len(tensor)) + peer)
    sockets.close()


@on_ranks(2)
def test_if_one_rank_cannot_connect_all_use_the_group():
    refused = mock.patch.object(socket, "create_connection", side_effect=OSError("no route"))
    with refused, pytest.warns(FallbackWarning, match=r"process group.*rank 1: no route"):
        check_lstm(Setting("pipeline"), 3, 2, 4, 5, route="units")
    check_lstm(Setting("pipeline"), 3, 2, 4, 5, route="batch")
    check_mlp(Setting("pipeline"), (70, 2, 6), 9)


@on_ranks(2)
def test_the_group_outlives_a_mismatch_and_a_refusal_by_all():
    lstm = SequenceParallelLSTM(3, 4, **OPTIONS)
    wanted = lstm(x := torch.ones(2, 2, 3))
    with pytest.raises(RankMismatchError, match="3 steps"):
        lstm(torch.ones(2 + dist.get_rank(), 2, 3))
    with pytest.raises(ValueError, match="3 features"):
        lstm(x[..., :2])
    torch.testing.assert_close(lstm(x), wanted)


@on_ranks(2)
def test_a_peer_that_refuses_or_fails_is_not_waited_for():
    os.environ["TP_LAYERS_TIMEOUT"] = "2"
    failing = mock.patch(
        "tp_layers.kernels.lstm.native_loop.serves", side_effect=ValueError("planted")
    )
    for features in (2, 3):
        lstm = SequenceParallelLSTM(3, 4, group=dist.new_group(), **OPTIONS)
        lstm(torch.ones(2, 2, 3))
        if dist.get_rank() == 1:
            with failing, pytest.raises(ValueError, match=r"features|planted"):
                lstm(torch.ones(2, 2, features))
        else:
            with pytest.raises(CommunicationError, match=r"rank 1.*(features|planted)"):
                lstm(torch.ones(2, 2, 3))
        dist.barrier()
