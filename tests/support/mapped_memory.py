"""GPUs with symmetric memory, on CPU ranks that map each other's files.

Only what torch has in C++ is replaced. Its Python, with the fused ops' pipelines, is the real one.
"""

import contextlib
import random
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from tp_layers.kernels.backends.peer import PeerBackend
from tp_layers.kernels.backends.vendor.cuda import CudaBackend

FUSED_OPS = ("fused_all_gather_matmul", "fused_matmul_reduce_scatter")


class Stream(contextlib.nullcontext):
    """A CPU finishes each launch before the next."""

    record_event = wait_event = wait_stream = lambda *arguments: None


class Handle:
    """One rank in turn dawdles after each barrier, so that the others run as far as they can."""

    def __init__(self, group, buffers):
        self.rank, self.world_size = group.rank(), group.size()
        self.timeouts = []  # of each barrier so far
        self._group, self._buffers, self._late = group, buffers, random.Random(0)

    def get_buffer(self, rank, sizes, dtype, storage_offset=0):
        elements = self._buffers[rank].view(dtype)
        return elements.narrow(0, storage_offset, torch.Size(sizes).numel()).view(sizes)

    def barrier(self, channel=0, timeout_ms=0):
        self.timeouts.append(timeout_ms)
        dist.barrier(self._group)
        time.sleep(0.003 * (self._late.randrange(self.world_size) == self.rank))


class Allocator:
    """Takes the place of the static methods of torch's `_SymmetricMemory`."""

    def __init__(self, folder):
        self.backend, self.multicast, self.is_full = "CUDA", False, False
        self.sizes, self.handles = [], {}
        self._folder, self._allocations = folder, {}

    def get_backend(self, device):
        return self.backend

    def has_multicast_support(self, device_type, device_idx):
        return self.multicast

    def empty_strided_p2p(self, size, stride, dtype, device, group_name=None, alloc_id=None):
        if self.is_full:
            raise RuntimeError("CUDA driver error: out of memory")
        group = dist.distributed_c10d._resolve_process_group(group_name)
        self.sizes += size
        files = [self._folder / f"{group_name}-{size[0]}-{rank}" for rank in range(group.size())]
        buffers = [torch.from_file(str(file), True, *size, dtype=dtype) for file in files]
        self._allocations[buffers[group.rank()].data_ptr()] = group, buffers
        return buffers[group.rank()]

    def rendezvous(self, tensor, group_name=None):
        if tensor.data_ptr() not in self.handles:
            group, buffers = self._allocations[tensor.data_ptr()]
            dist.barrier(group)
            self.handles[tensor.data_ptr()] = Handle(group, buffers)
        return self.handles[tensor.data_ptr()]


def patched(owner, **functions):
    """Each call is checked against the signature of the function that it replaces."""
    return [
        mock.patch.object(owner, name, autospec=True, side_effect=function)
        for name, function in functions.items()
    ]


@contextlib.contextmanager
def gpus(folder):
    """Gives the host, whose settings a test may change, with its `allocator` and fused `ops`."""
    size, stream = dist.get_world_size(), Stream()
    host = SimpleNamespace(
        allocator=Allocator(folder), device=dist.get_rank(), peer_access=True, nvlinks=18, ops={}
    )

    def links(device_type, connection_type):
        return SimpleNamespace(matrix=[[host.nvlinks] * size] * size)

    stand_ins = [
        *patched(
            torch.cuda,
            device_count=lambda: size,
            current_device=lambda: host.device,
            get_device_properties=lambda index: SimpleNamespace(uuid=f"GPU-{index}"),
            can_device_access_peer=lambda own, peer: host.peer_access,
            is_current_stream_capturing=lambda: False,
            current_stream=lambda: stream,
            Stream=lambda *_, **__: Stream(),
            _sleep=lambda cycles: None,
        ),
        *patched(torch._C._distributed_c10d, _detect_dma_connectivity=links),
        mock.patch.multiple(
            _symmetric_memory, _SymmetricMemory=host.allocator, _backend_streams={}
        ),
        *(
            mock.patch.multiple(kind, device_types=("cpu",), why_unavailable=lambda: None)
            for kind in (CudaBackend, PeerBackend)
        ),
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        library = stack.enter_context(torch.library._scoped_library("symm_mem", "FRAGMENT"))
        for name in FUSED_OPS:
            on_cuda = getattr(_symmetric_memory, f"_{name}")
            host.ops[name] = mock.create_autospec(on_cuda, side_effect=on_cuda)
            library.impl(name, host.ops[name], "CPU")
        yield host
