"""Symmetric memory serves only where it is known to work, and one rank's trouble strands no one."""

import inspect
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from tp_layers.kernels import BackendUnavailableError
from tp_layers.kernels.comm.symmetric_memory import ALLOW_SHARED_GPU, SymmetricMemory
from tp_layers.kernels.comm.wire import Wire

from mapped_memory import Allocator, Handle, gpus
from ranks import on_ranks

CPU = torch.device("cpu")


@on_ranks(2)
def test_one_ranks_trouble_stops_all_before_any_rendezvous_or_barrier(tmp_path):
    wire = Wire(dist.group.WORLD)
    for hardware, allocator, environment, reason in [
        ({"peer_access": False}, {}, {}, "no peer access"),
        ({"nvlinks": 0}, {}, {}, "no NVLink"),
        ({}, {}, {"NCCL_P2P_DISABLE": "1"}, "NCCL_P2P_DISABLE"),
        ({}, {}, {"NCCL_P2P_LEVEL": "LOC"}, "NCCL_P2P_LEVEL"),
        ({}, {"backend": "NVSHMEM"}, {}, "backend NVSHMEM"),
        ({}, {"multicast": True}, {"NCCL_NVLS_ENABLE": "0"}, "DISABLE_MULTICAST=1"),
        ({}, {"is_full": True}, {}, "cannot allocate .*out of memory"),
    ]:
        with gpus(tmp_path) as host, mock.patch.dict(os.environ):
            if wire.rank == 1:
                vars(host).update(hardware)
                vars(host.allocator).update(allocator)
                os.environ.update(environment)
            with pytest.raises(BackendUnavailableError, match=f"rank 1: .*{reason}"):
                SymmetricMemory(wire, CPU, 64, barriers=True)
            assert not host.allocator.handles


@on_ranks(2)
def test_where_it_serves(tmp_path):
    wire = Wire(dist.group.WORLD)
    os.environ.update(TP_LAYERS_TIMEOUT="70", NCCL_P2P_DISABLE="0", NCCL_NVLS_ENABLE="0")
    with gpus(tmp_path) as host:
        host.nvlinks = 0
        SymmetricMemory(wire, CPU, 64, barriers=False)
        host.device = 0
        with pytest.raises(BackendUnavailableError, match=f"same GPU.* {ALLOW_SHARED_GPU}=1"):
            SymmetricMemory(wire, CPU, 128, barriers=True)
        os.environ[ALLOW_SHARED_GPU] = "1"
        memory = SymmetricMemory(wire, CPU, 128, barriers=True)
        assert [handle.timeouts for handle in host.allocator.handles.values()] == [[], [70000]]
        memory.of_rank(1 - wire.rank, (2,), torch.int64).fill_(wire.rank + 5)
        memory.barrier(0)
        assert memory.of_rank(wire.rank, (2,), torch.int64).tolist() == [6 - wire.rank] * 2


@pytest.mark.parametrize("stand_in", [Allocator, Handle])
def test_the_stand_ins_take_the_arguments_that_torch_does(stand_in):
    """`autospec` cannot read the signature of a C++ function, but its docstring has it."""
    for name, method in inspect.getmembers(stand_in, inspect.isfunction):
        if name != "__init__":
            declared = getattr(_SymmetricMemory, name).__doc__.splitlines()[0]
            theirs = [word for word in re.findall(r"(\w+): ", declared) if word != "self"]
            ours = list(inspect.signature(method).parameters)[1:]
            assert theirs in (ours, [f"arg{index}" for index in range(len(ours))]), declared
