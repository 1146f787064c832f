"""A group that cannot send from a CPU, as on NCCL and HCCL, sets itself up through its store."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import CommunicationError, RankMismatchError
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.runtime.communicator import Communicator
from tp_layers.kernels.runtime.request import Request

from ranks import on_ranks


def without_a_cpu(wire):
    wire.device_types = ["cuda"]
    return wire


@on_ranks(3)
def test_messages_pass_without_the_group_and_leave_few_keys():
    store, rank = dist.group.WORLD.get_group_store(), dist.get_rank()
    with mock.patch.object(dist, "batch_isend_irecv", side_effect=AssertionError):
        for use in range(2):  # as a group does that takes a destroyed one's name
            wire = without_a_cpu(Wire(dist.group.WORLD))
            for number in range(1 + use):
                values = wire.exchange("a test", [use, number, rank])
                assert values == [[use, number, member] for member in range(3)]
        with pytest.raises(RankMismatchError, match="rank 1: True"):
            wire.compare("a test", str(rank == 1))
    left = [store.check([wire._store._keys(number)[rank]]) for number in (1, 2, 3)]
    assert left == [False, False, True]


@on_ranks(2)
def test_a_restarted_job_does_not_read_what_one_rank_sent_before():
    for late in range(2):
        if dist.get_rank() == late:  # its peer died before their first message
            impatient = mock.patch.dict(os.environ, TP_LAYERS_TIMEOUT="0.05")
            with impatient, pytest.raises(CommunicationError):
                without_a_cpu(Wire(dist.group.WORLD)).exchange("a test", "stale")
        dist.barrier()
        time.sleep(0.1 * (dist.get_rank() == late))
        assert without_a_cpu(Wire(dist.group.WORLD)).exchange("a test", late) == [late] * 2
        dist.barrier()


@on_ranks(2)
def test_a_late_rank_is_named():
    os.environ["TP_LAYERS_TIMEOUT"] = "0.2"
    if dist.get_rank() == 0:
        with pytest.raises(CommunicationError, match=r"a test: timed out .* for rank 1"):
            without_a_cpu(Wire(dist.group.WORLD)).exchange("a test", None)


@on_ranks(2)
def test_on_an_accelerator_calls_are_compared_only_while_their_codec_is_in_doubt():
    communicator, rank = Communicator(dist.group.WORLD), dist.get_rank()
    wire = without_a_cpu(communicator.wire)

    def compares(compress, rows=4):
        call = Op.ALL_GATHER_MATMUL, torch.bfloat16, torch.device("cuda"), (rows, rows), 128
        with mock.patch.object(wire, "compare", wraps=wire.compare) as compare:
            communicator._compare_if_in_doubt(Request(*call, compress=compress))
        return compare.called

    with pytest.raises(RankMismatchError, match="compress=int8"):
        compares("int8" if rank else None)
    assert [compares(None), compares(None, rows=5)] == [True, False]
    assert [compares("int8"), compares("int8"), compares(None)] == [True] * 3
    with pytest.raises(RankMismatchError, match="compress=int8"):
        compares("int8" if rank else None)
