"""Runs real code as rank 0 of a job on GPUs that do not exist, and records what it launches.

Stand-ins take the place of CUDA's streams, NCCL, symmetric memory and the peers at the group's
store, and of nothing above them.
"""

import contextlib
import ctypes
import os
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import _symmetric_memory
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tp_layers.kernels import custom_op
from tp_layers.kernels.backends import Backend
from tp_layers.kernels.comm.p2p import CONTROL_TAG
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.trial import Trial
from tp_layers.schedule import choice

from simulator import timeline
from simulator.trace import Barrier, Collective, Gemm, MemoryPass, Messages, Stream, Trace, races

DEVICE = torch.device("cuda", 0)
aten = torch.ops.aten
_GEMMS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_NO_KERNEL = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)
# Host time counts the Python calls of both sides, and of the parts of torch that they go through.
_COUNTED = ("tp_layers", "megatron", "torch/distributed", "torch/nn", "torch/autograd", "torch/amp")


class Gpu:
    def __init__(self, machine, ranks):
        self.machine, self.ranks = machine, ranks
        self.capturing = False
        self.main = self.current = Stream("the caller's stream")
        self.nccl = Stream("NCCL's stream")
        self.streams = [self.main, self.nccl]
        self.peer_storages = {}  # the peer that each mapped buffer belongs to
        self.symmetric_memories = {}  # kept alive, or a new storage could take such an id
        self.store = _Store(self)
        self.connected = set()  # the peers for which NCCL holds point-to-point channels
        self.trace = Trace()
        self._elapsed, self._replayed = 0.0, 0

    def launch(self, name, work, reads=(), writes=(), stream=None):
        with _uncounted():
            self.trace.launch(name, work, stream or self.current, reads, writes)

    def record(self, run):
        """The trace of run(). It must be free of races, as must all that ran before."""
        self._end_trace()
        run()
        return self._end_trace()

    def clock(self, device=None):
        """Synchronises, and gives the predicted time."""
        self.host_waits("a timing")
        with _uncounted():
            self._elapsed += timeline.seconds(self.trace, self.machine, self._replayed)
        self._replayed = len(self.trace.launches)
        self.trace.python_calls = self.trace.torch_calls = 0
        return self._elapsed

    def peer_of(self, tensor):
        """0 for this rank's own memory."""
        return self.peer_storages.get(tensor.untyped_storage()._cdata, 0)

    def host_waits(self, why):
        if self.capturing:
            raise RuntimeError(f"the host waits for {why} while a graph is captured")

    def _end_trace(self):
        with _uncounted():
            found = races(self.trace, self.main)
        trace, self.trace, self._replayed = self.trace, Trace(), 0
        for stream in self.streams:
            stream.tail = frozenset()
        if found:
            raise RaceError("\n".join(found[:5]))
        return trace


class RaceError(AssertionError):
    pass


@contextlib.contextmanager
def _uncounted():
    counter = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(counter)


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.prim.device.default and isinstance(args[0], FakeTensor):
            return args[0].fake_device
        kwargs = kwargs or {}
        if op.namespace == "symm_mem":
            with self:
                return _async_tp(op, *args, **kwargs)
        with _uncounted():
            if op is aten._local_scalar_dense.default:
                self.gpu.host_waits("a value")
            result = op(*args, **kwargs)
            if op.is_view or op.overloadpacket in _NO_KERNEL:
                self.gpu.trace.torch_calls += 1
            elif writes := [t for t in tree_leaves(result) if torch.is_tensor(t) and t.is_cuda]:
                self._launch(op, args, kwargs, writes)
            return result

    def _launch(self, op, args, kwargs, writes):
        reads = [t for t in tree_leaves(args) if torch.is_tensor(t)]
        if op.overloadpacket in (aten.copy_, aten.zero_, aten.fill_) or kwargs.get("beta") == 0:
            reads = reads[1:]
        size = sum(map(_bytes, reads + writes))
        source, target = (
            [(peer, _bytes(t)) for t in tensors if (peer := self.gpu.peer_of(t))]
            for tensors in (reads, writes)
        )
        if op.overloadpacket in _GEMMS:
            a, b = reads[-2:]
            work = Gemm(a.shape[-2], b.shape[-1], a.shape[-1], a.shape[:-2].numel(), size)
        elif source or target:
            work = Messages(target, source, by_copy_engine=True)
        else:
            work = MemoryPass(size)
        self.gpu.launch(op.overloadpacket.__name__, work, reads, writes)


def _bytes(tensor):
    """An expanded dimension is read once."""
    sizes = (
        n if stride else min(n, 1) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return torch.Size(sizes).numel() * tensor.itemsize


def _async_tp(op, *args, **kwargs):
    """What torch runs for its fused ops on a GPU, which is Python."""
    name = op.overloadpacket.__name__
    assert not name.startswith("multimem"), "the rendezvous got no multicast"
    return getattr(_symmetric_memory, f"_{name}")(*args, **kwargs)


class _Work(dist.Work):
    def __init__(self, gpu, event):
        super().__init__()
        self.gpu, self.event = gpu, event

    def wait(self, timeout=None):
        self.gpu.trace.torch_calls += 1
        self.gpu.current.wait(self.event)
        return True


class _Store(dist.HashStore):
    """Each peer answers as this rank does, but for its own host and GPU. A key ends in its rank."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.messages = gpu, 0

    def set(self, key, text):
        self.gpu.host_waits("its peers")
        self.messages += 1
        host = socket.gethostname()
        for rank in range(self.gpu.ranks):
            its_host = host + "+" * (rank // self.gpu.machine.gpus_per_host)
            answer = text.replace(f'"{host}"', f'"{its_host}"').replace('"GPU-0"', f'"GPU-{rank}"')
            super().set(f"{key.removesuffix('/0')}/{rank}", answer)


class _Nccl(dist.ProcessGroup):
    """A blocking collective runs on the current stream, and all else on NCCL's own, after it."""

    gpu = None
    _device_types = (DEVICE,)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.messages = []

    def getBackendName(self):
        return "fake-nccl"

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def get_group_store(self):
        return self.gpu.store

    def all_gather_single(self, out, shard, options):
        return self._run("all_gather", Collective(out.nbytes, self.size(), 1), shard, out, options)

    def reduce_scatter_single(self, out, terms, options):
        work = Collective(terms.nbytes, self.size(), 1)
        return self._run("reduce_scatter", work, terms, out, options)

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single  # before 2.13

    def allreduce(self, tensors, options):
        work = Collective(tensors[0].nbytes, self.size(), 2)
        return self._run("all_reduce", work, tensors[0], tensors[0], options)

    def all_to_all_single(self, out, input, out_rows, in_rows, options):
        """NCCL sends to each peer directly, from one call of the host's."""
        row_bytes = input.stride(0) * input.itemsize
        ways = ([(p, n * row_bytes) for p, n in enumerate(r) if n] for r in (in_rows, out_rows))
        return self._run("all_to_all", Messages(*ways), input, out, options)

    alltoall_base = all_to_all_single

    def send(self, tensors, peer, tag):
        assert tag != CONTROL_TAG, "for a control message, NCCL would hold hundreds of MiB a peer"
        self.gpu.connected.add(peer)
        self.messages.append((True, peer, tensors[0]))

    def recv(self, tensors, peer, tag):
        self.messages.append((False, peer, tensors[0]))

    def end_batch(self):
        ways = [[m[1:] for m in self.messages if m[0] == sends] for sends in (True, False)]
        self.messages = []
        work = Messages(*([(peer, tensor.nbytes) for peer, tensor in way] for way in ways))
        return self._start("send_recv", work, *([tensor for _, tensor in way] for way in ways))

    def _run(self, name, work, input, out, options):
        assert input.is_contiguous() and out.is_contiguous(), "NCCL takes contiguous tensors"
        if options.asyncOp:
            return self._start(name, work, [input], [out])
        return self.gpu.launch(name, work, [input], [out])

    def _start(self, name, work, reads, writes):
        gpu = self.gpu
        gpu.trace.torch_calls += 2  # an event before, and one after
        gpu.nccl.wait(gpu.current.tail)
        gpu.launch(name, work, reads, writes, gpu.nccl)
        return _Work(gpu, gpu.nccl.tail)


class _CudaStream:
    def __init__(self, gpu, stream=None):
        self.gpu, self.stream = gpu, stream or Stream(f"side stream {len(gpu.streams) - 1}")
        if stream is None:
            gpu.streams.append(self.stream)

    def __eq__(self, other):
        return self.stream is other.stream

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self):
        self.gpu.trace.torch_calls += 1
        return self.stream.tail

    def wait_event(self, event):
        self.gpu.trace.torch_calls += 1
        self.stream.wait(event)

    def __enter__(self):
        self.gpu.trace.torch_calls += 2
        self.outer, self.gpu.current = self.gpu.current, self.stream

    def __exit__(self, *error):
        self.gpu.current = self.outer


class _SymmetricMemory:
    rank = 0

    def __init__(self, gpu, memory):
        gpu.host_waits("new symmetric memory")
        self.gpu, self.world_size = gpu, gpu.ranks
        self.buffers = [memory, *(torch.empty_like(memory) for _ in range(1, gpu.ranks))]
        for peer, buffer in enumerate(self.buffers):
            gpu.peer_storages[buffer.untyped_storage()._cdata] = peer

    def get_buffer(self, rank, shape, dtype, storage_offset=0):
        self.gpu.trace.torch_calls -= 2  # it is one call, not three
        elements = self.buffers[rank].view(dtype)
        return elements.narrow(0, storage_offset, torch.Size(shape).numel()).view(shape)

    def barrier(self, channel=0, timeout_ms=0):
        self.gpu.launch("barrier", Barrier())


class _CurrentDevice(str):
    """An index, which a CPU build of torch takes as a device only in this form."""

    __hash__ = str.__hash__

    def __index__(self):
        return 0

    def __eq__(self, other):
        return other == 0


def _allow_cuda_tensors():
    """A CPU build of torch has no device guard for CUDA. The CPU's, which does nothing, serves."""
    c10 = ctypes.CDLL(next((Path(torch.__file__).parent / "lib").glob("libc10.*")))
    guards = (ctypes.c_void_p * 2).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[1] or guards[0]


def _stand_ins(gpu):
    machine = gpu.machine
    batch_isend_irecv = dist.batch_isend_irecv

    def rendezvous(memory):
        if id(memory) not in gpu.symmetric_memories:
            gpu.symmetric_memories[id(memory)] = _SymmetricMemory(gpu, memory)
        return gpu.symmetric_memories[id(memory)]

    def nvlinks(device_type, connection_type):
        count = machine.gpus_per_host
        return SimpleNamespace(matrix=[[machine.link.copy_bandwidth > 0] * count] * count)

    def batch(operations):
        batch_isend_irecv(operations)
        return [operations[0].group.end_batch()]

    yield mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        is_current_stream_capturing=lambda: gpu.capturing,
        device_count=lambda: machine.gpus_per_host,
        current_device=lambda: _CurrentDevice(DEVICE),
        get_device_name=lambda device=None: "a simulated H100",
        get_device_properties=lambda index: SimpleNamespace(uuid=f"GPU-{index}"),
        can_device_access_peer=lambda own, peer: True,
        current_stream=lambda device=None: _CudaStream(gpu, gpu.current),
        default_stream=lambda device=None: _CudaStream(gpu, gpu.main),
        Stream=lambda *args, **kwargs: _CudaStream(gpu),
        _sleep=lambda cycles: None,
        _lazy_init=lambda: None,
    )
    allocator = SimpleNamespace(
        get_backend=lambda device: "CUDA",
        has_multicast_support=lambda device_type, index: True,  # as a device may wrongly claim
        empty_strided_p2p=lambda size, _, dtype, *__: torch.empty(size, dtype=dtype, device=DEVICE),
        rendezvous=rendezvous,
    )
    yield mock.patch.multiple(_symmetric_memory, _SymmetricMemory=allocator, _backend_streams={})
    yield mock.patch.object(torch._C._distributed_c10d, "_detect_dma_connectivity", nvlinks)
    yield mock.patch.object(dist, "batch_isend_irecv", batch)
    yield mock.patch.object(_Nccl, "gpu", gpu)
    # Fake tensors hold no values, so there is nothing to check.
    yield mock.patch.object(Backend, "trusted", True)
    yield mock.patch.multiple(Trial, why_wrong=lambda *_: None, prepare_timing=lambda _: None)
    # Predicted times have no noise.
    yield mock.patch.multiple(tuning, clock=gpu.clock, _ROUNDS=1)
    # Our ops take their usual eager route, as if nothing watched them.
    yield mock.patch.multiple(
        custom_op, _active_modes=lambda: 0, _PLAIN={*custom_op._PLAIN, FakeTensor}
    )
    yield mock.patch.multiple(choice, is_watched=lambda: False, _is_plain=lambda tensor: True)


@contextlib.contextmanager
def fake_gpu(machine, ranks, **environment):
    _allow_cuda_tensors()
    if not hasattr(dist.Backend, "FAKE_NCCL"):
        dist.Backend.register_backend("fake_nccl", _Nccl, devices=["cuda"])
    gpu, counted = Gpu(machine, ranks), {}
    environment.setdefault("TP_LAYERS_SCHEDULE", "off")  # blocks.py alone has a whole graph

    def count_calls(frame, event, argument):
        if event == "call":
            if (file := frame.f_code.co_filename) not in counted:
                counted[file] = "simulator" not in file and any(part in file for part in _COUNTED)
            gpu.trace.python_calls += counted[file]

    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, TP_LAYERS_CACHE_DIR=cache, **environment))
        dist.init_process_group("fake_nccl", store=dist.HashStore(), rank=0, world_size=ranks)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        for stand_in in (*_stand_ins(gpu), _Kernels(gpu)):
            stack.enter_context(stand_in)
        sys.setprofile(count_calls)
        stack.callback(sys.setprofile, None)
        yield gpu
