"""The `triton` backend on the fake GPU: its host code is real, and its kernels are modelled here.

A kernel is replayed program by program and tile by tile, with the grid and the tiles that its
launcher chose. The peers are in step, so their rows arrive when this rank's copies end.
"""

import contextlib
import heapq
import importlib
import math
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from tp_layers.kernels.backends.triton import backend
from tp_layers.kernels.backends.triton.tiles import ARCHITECTURES, SPARE_PROCESSORS, Machine
from tp_layers.kernels.comm import codec

from simulator.fake_gpu import _uncounted
from simulator.trace import Barrier, MemoryPass

LAUNCH = 2.5  # the host's time for a kernel in Triton, over that for one of torch's
FLAG_BYTES = 8
H100 = ARCHITECTURES["sm_90"]


@dataclass(eq=False)
class Pushes:
    """A round's copies, each followed by its flag, as one launch that starts with its last copy.

    So with one hardware queue the GEMM waits until then, as it would behind single copies.
    """

    sizes: list[int]
    streams: list[object]
    arrivals: list[float] = field(default_factory=list)  # of each peer's rows

    def host_seconds(self, machine):
        return len(self.sizes) * machine.kernel_launch

    def run(self, device, at):
        machine, free, self.arrivals = device.machine, device.links[False], []
        ends = dict.fromkeys(self.streams, at)
        for size, stream in zip(self.sizes, self.streams, strict=True):
            start = ends[stream]
            ends[stream] += machine.copy_start
            if size == FLAG_BYTES:
                self.arrivals.append(ends[stream])
            else:
                ends[stream] = free = max(ends[stream], free) + size / machine.link.copy_bandwidth
        return start, max(ends.values())


@dataclass(eq=False)
class Kernel:
    programs: int
    memory_bytes: int

    def host_seconds(self, machine):
        return LAUNCH * machine.kernel_launch

    def run(self, device, at):
        machine = device.machine
        start = max(at, *device.sms)
        first = start + machine.kernel_start
        end = max(self.finish(device, first), first + self.memory_bytes / machine.memory_bandwidth)
        device.sms = [end] * machine.sms
        return start, end


@dataclass(eq=False)
class Pass(Kernel):
    after: object  # the Pushes or the Scatter whose data it reads

    def finish(self, device, at):
        ready = max(at, *self.after.arrivals)
        return ready + self.memory_bytes / device.machine.memory_bandwidth


@dataclass(eq=False)
class Gemm(Kernel):
    tiles: object
    rows: tuple[int, ...]  # each rank's, in the order of the kernel
    pushes: Pushes | None  # those that run beside it

    def seconds(self, machine, depth):
        largest = H100.tiles[0]
        flops = 2 * largest.m * largest.n * depth * self.tiles.cost
        return flops / (machine.triton_rate * machine.flops / machine.sms)

    def count(self, rows, columns):
        return math.ceil(rows / self.tiles.m) * math.ceil(columns / self.tiles.n)

    def interference(self, machine):
        """As for every other transfer, its bytes cost the kernel beside it some memory time."""
        return sum(self.pushes.sizes) * machine.interference / machine.memory_bandwidth


@dataclass(eq=False)
class Gather(Gemm):
    n: int
    k: int

    def finish(self, device, at):
        clocks, tile = [at + self.interference(device.machine)] * self.programs, 0
        for rows, arrival in zip(self.rows, [at, *self.pushes.arrivals], strict=True):
            for _ in range(self.count(rows, self.n)):
                program, tile = tile % self.programs, tile + 1
                clocks[program] = max(clocks[program], arrival) + self.seconds(
                    device.machine, self.k
                )
        return max(*clocks, *self.pushes.arrivals)


@dataclass(eq=False)
class Scatter(Gemm):
    """A program goes on only when its tile has left, and shares the link with any copies."""

    n: int
    k: int
    to_all: bool
    arrivals: list[float] = field(default_factory=list)

    def finish(self, device, at):
        machine, ranks = device.machine, len(self.rows)
        runs = [(sum(self.rows), ranks - 1)] if self.to_all else [(r, 1) for r in self.rows[1:]]
        runs += [] if self.to_all else [(self.rows[0], 0)]
        sizes = []  # what each tile sends
        for rows, copies in runs:
            count = self.count(rows, self.n)
            sizes += [2 * rows * self.n * copies / max(1, count)] * count
        each, link = self.seconds(machine, self.k), device.links[False]
        end = at = at + sum(sizes) * machine.interference / machine.memory_bandwidth
        due = [(at + each, tile) for tile in range(min(self.programs, len(sizes)))]
        while due:
            done, tile = heapq.heappop(due)
            if wire := sizes[tile] / machine.link.bandwidth:
                if self.pushes and max(done, link) < max(self.pushes.arrivals, default=0):
                    self.pushes.arrivals[-1] += wire
                    wire *= 2
                done = link = max(done, link) + wire
            if tile + self.programs < len(sizes):
                heapq.heappush(due, (done + each, tile + self.programs))
            end = max(end, done)
        device.links[False], self.arrivals = link, [link + machine.barrier]
        return end


class _Recorded:
    """Takes the place of a function under `triton.jit`."""

    on_launch = None

    def __init__(self, function):
        self.function = function

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            with _uncounted():
                named = dict(zip(self.function.__code__.co_varnames, arguments, strict=False))
                self.on_launch(self.function.__name__, grid[0], SimpleNamespace(**named, **options))

        return launch


def _import_without_triton(module):
    triton = mock.MagicMock()
    triton.jit = lambda function=None, **_: _Recorded(function) if function else _Recorded
    triton.tools.tensor_descriptor.TensorDescriptor = lambda matrix, *_: matrix
    names = "", ".language", ".language.extra.cuda", ".tools.tensor_descriptor"
    stand_ins = {f"triton{name}": triton for name in names}
    stand_ins["triton.tools.tensor_descriptor"] = triton.tools.tensor_descriptor
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(f"tp_layers.kernels.{module}")
    finally:
        for name in stand_ins:
            del sys.modules[name]
        sys.modules.update(real)


class _Launches:
    def __init__(self, gpu):
        self.gpu = gpu
        self.rows, self.senders = {}, {}  # of each page's round
        self.pushes = None  # of the round that is open

    def began(self, half):
        self.rows[id(half.page)] = half.rows
        return half

    def sent(self, half, first):
        """Makes one launch of the copies that were recorded from `first` on."""
        copies = self.gpu.trace.launches[first:]
        del self.gpu.trace.launches[first + 1 :]
        one, sizes = copies[0], [copy.accesses[-1].runs[0] for copy in copies]
        streams = [copy.stream for copy in copies]
        one.name, one.work = "pushes", Pushes([end - start for start, end in sizes], streams)
        one.accesses = [access for copy in copies for access in copy.accesses]
        one.python_calls = sum(copy.python_calls for copy in copies)
        one.torch_calls = sum(copy.torch_calls for copy in copies)
        for stream in streams:
            stream.tail = frozenset([first])
        self.pushes = self.senders[id(half.page)] = one.work

    def kernel(self, name, programs, a):
        if name in ("pack_kernel", "unpack_kernel"):
            *reads, out = [a.values, a.packed] if name == "pack_kernel" else [a.terms, a.own, a.out]
            reads = [tensor for tensor in reads if tensor is not None]
            work = CodecPass(_bytes([*reads, out]))
            return self.gpu.launch(name.removesuffix("_kernel"), work, reads, [out])
        page = id(a.page)
        if name == "begin_round_kernel":
            return self.gpu.launch("begin_round", Begin(), writes=[a.page])
        rows, sender = self.rows[page], self.senders.get(page)
        tiles = {(t.m, t.n): t for t in H100.tiles}[a.M, a.N] if "matmul" in name else None
        if name == "gather_matmul_kernel":
            reads, writes = [a.gathered, a.weight], [a.out]
            work = Gather(programs, _bytes(reads + writes), tiles, rows, sender, a.n, a.k)
        elif name == "wait_for_rows_kernel":
            reads, writes, work = [], [], Pass(programs, 0, sender)
        elif name == "matmul_scatter_kernel":
            reads, writes, sizes = [a.input, a.weight], [a.terms], (a.n, a.k, a.TO_ALL)
            work = Scatter(programs, _bytes(reads), tiles, rows, self.pushes, *sizes)
            self.senders[page] = work
        elif name == "sum_terms_kernel":
            reads, writes = [a.terms], [a.out]
            work = Pass(programs, (1 + len(rows)) * a.out.nbytes, sender)
        else:
            reads, writes = [a.gathered], [a.out]
            work = Pass(programs, 4 * sum(rows) * a.n, sender)
        self.gpu.launch(name.removesuffix("_kernel"), work, [a.page, *reads], writes)


class Begin(Barrier):
    host_seconds = Kernel.host_seconds


class CodecPass(MemoryPass):
    host_seconds = Kernel.host_seconds


def _bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


@contextlib.contextmanager
def triton_kernels(gpu):
    """In `fake_gpu`, this lets `backend="triton"` and the codec's kernels work without Triton."""
    workspace = _import_without_triton("backends.triton.schedules").Workspace
    int8 = _import_without_triton("compute.triton.int8")
    launches, begin, send = _Launches(gpu), workspace.begin, workspace.send

    def sending(self, half):
        first = len(gpu.trace.launches)
        send(self, half)
        launches.sent(half, first)

    machine = Machine(H100, gpu.machine.sms - SPARE_PROCESSORS)
    watch = SimpleNamespace(error=lambda op: None, log_in_background=lambda: None)
    available = {"why_unavailable": lambda: None, "_why_not_here": lambda self: None}
    with (
        mock.patch.object(_Recorded, "on_launch", launches.kernel),
        mock.patch.multiple(workspace, begin=lambda *a: launches.began(begin(*a)), send=sending),
        mock.patch.multiple(backend.TritonBackend, **available),
        mock.patch.multiple(backend, machine_of=lambda device: machine, Watch=lambda *_: watch),
        mock.patch.object(codec, "_kernels", lambda values: int8),
        mock.patch.object(torch.cuda, "stream", lambda stream: stream),
    ):
        yield
