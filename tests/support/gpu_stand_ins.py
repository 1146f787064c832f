"""CUDA's streams, graphs and symmetric memory, for the `triton` backend on interpreted CPU ranks.

The backend's code for GPUs runs unchanged on them, and what it does is recorded as a Trace.
"""

import contextlib
import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.distributed import _symmetric_memory

from tp_layers.kernels.backends.triton import backend, peer_memory, tiles
from tp_layers.kernels.backends.triton.protocol import PAGE_BYTES, Word
from tp_layers.kernels.comm import symmetric_memory
from tp_layers.kernels.compute.reduce import WeightGradient
from tp_layers.kernels.runtime.group import group_of
from tp_layers.models.overlay import Overlay

from interleavings import Copy, Count, Kernel, Read, Signal, StreamWait, Wait, Write


class Stream:
    def __init__(self, gpu, name):
        self._gpu, self.name = gpu, name

    def wait_stream(self, other):
        assert self._gpu.graph is None, "a graph would wait for work outside it, or branch"
        self._gpu.trace.append(StreamWait(self.name, other.name))


class GPU:
    """Runs everything as it is launched, or holds it back for a graph."""

    def __init__(self):
        self.trace, self.graph = [], None
        self.current = Stream(self, "main")
        self._program = None  # the actions of the running kernel's current program
        self._base = self._end = self._half_bytes = 0

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before

    @contextlib.contextmanager
    def capture(self):
        """Gives the function that replays."""
        graph = self.graph = []
        yield lambda: [launch() for launch in graph]
        self.graph = None

    def launch(self, work):
        work() if self.graph is None else self.graph.append(work)

    def empty_strided_p2p(self, sizes, stride, dtype, device, group_name):
        (size,) = sizes
        wire = group_of(None).communicator.wire
        self._memory = peer_memory.SharedMemory(wire, size)
        self._base, self._half_bytes = self._memory.of_ranks[0].data_ptr(), size // 2
        self._end = self._base + wire.size * size
        return self._memory.of_ranks[wire.rank].fill_(0xFF)  # NaN, and flags far from clear

    def rendezvous(self, tensor):
        def get_buffer(peer, sizes, dtype):
            return self._memory.of_ranks[peer].view(dtype).view(sizes)

        return SimpleNamespace(get_buffer=get_buffer)

    def words(self, addresses):
        """Those in the workspaces, as numbers of 64-bit words."""
        addresses = np.asarray(addresses, dtype=np.int64).ravel()
        inside = addresses[(self._base <= addresses) & (addresses < self._end)]
        return frozenset(np.unique((inside - self._base) // 8).tolist())

    def words_of(self, tensor):
        elements = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
        places = elements.as_strided(tensor.shape, tensor.stride(), 0)
        return self.words(tensor.data_ptr() + places.numpy() * tensor.itemsize)

    def is_flag(self, word):
        return Word.ARRIVED <= word % (self._half_bytes // 8) < PAGE_BYTES // 8

    def writing(self, words, value):
        flag = len(words) == 1 and self.is_flag(*words)
        return Signal(words, int(value())) if flag else Write(words)

    def recorders(self):
        from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

        from tp_layers.kernels.backends.triton import begin_round, flags

        def before(owner, name, action):
            """Adds what `action` makes of the arguments to the running program."""
            real = getattr(owner, name)

            def recording(*arguments, **options):
                if (made := action(*arguments, **options)) is not None:
                    self._program.append(made)
                return real(*arguments, **options)

            return mock.patch.object(owner, name, recording)

        def wait(page, flags, peers, stamp):
            return Wait(self.words((flags + peers).handle.data), stamp.handle.data.item())

        def signal(words, value):
            return Signal(self.words(words.handle.data), value.handle.data.item())

        def load(pointers, mask, *_, **__):
            return Read(self.words(pointers.data[mask.data]))

        def store(pointers, values, mask, *_):
            return self.writing(self.words(pointers.data[mask.data]), values.data.item)

        def atomic(operation, pointers, *_):
            return None if self.is_flag(min(self.words(pointers.data))) else Count()

        def next_program(*index):
            self._program = []
            self.trace[-1].programs.append(self._program)

        run, copy = InterpretedFunction.run, torch.Tensor.copy_

        def run_kernel(kernel, *arguments, **options):
            self.trace.append(Kernel(self.current.name, kernel.__name__, []))
            with mock.patch.object(torch.Tensor, "copy_", copy):  # the interpreter's own
                run(kernel, *arguments, **options)

        def run_copy(target, source):
            actions = [
                Read(self.words_of(source)),
                self.writing(self.words_of(target), source.item),
            ]
            self.trace.append(Copy(self.current.name, [actions]))
            copy(target, source)

        add = WeightGradient.add

        def run_cublas(gradient, *factors):
            reads = [Read(self.words_of(factor)) for factor in factors]
            self.trace.append(Kernel(self.current.name, "cublas", [reads]))
            with mock.patch.object(torch.Tensor, "copy_", copy):
                add(gradient, *factors)

        def launching(work):
            return lambda *a, **k: self.launch(functools.partial(work, *a, **k)) or a[0]

        return [
            before(flags, "wait", wait),
            before(begin_round, "wait", wait),
            before(flags, "store_release", signal),
            before(interpreter_builder, "create_masked_load", load),
            before(interpreter_builder, "create_masked_store", store),
            before(interpreter_builder, "create_atomic_rmw", atomic),
            before(interpreter_builder, "set_grid_idx", next_program),
            mock.patch.object(InterpretedFunction, "run", launching(run_kernel)),
            mock.patch.object(torch.Tensor, "copy_", launching(run_copy)),
            mock.patch.object(WeightGradient, "add", launching(run_cublas)),
        ]


@contextlib.contextmanager
def stand_in_gpu(open_backend):
    """Gives the GPU, and the backend that `open_backend` has opened on it."""
    gpu, cpu = GPU(), torch.device("cpu")
    sides = itertools.count()
    cuda = SimpleNamespace(
        Stream=lambda device, priority: Stream(gpu, f"side {next(sides)}"),
        stream=gpu.stream,
        current_stream=lambda: gpu.current,
        is_current_stream_capturing=lambda: gpu.graph is not None,
    )

    def zeros(*size, pin_memory=False, **options):
        return torch.zeros(*size, **options)

    # TMA also loads rows that a tile then discards. Masked loads show exactly what it uses.
    small = tiles.Architecture((tiles.Tiles(16, 16, 16, 1, 1, 1),), has_tma=False, block=(16, 16))
    with contextlib.ExitStack() as patches:
        for owner, name, replacement in [
            (peer_memory, "torch", Overlay(torch, cuda=cuda, zeros=zeros)),
            (symmetric_memory, "torch", Overlay(torch, cuda=cuda)),
            (symmetric_memory, "_why_unreachable", lambda *_: None),
            (symmetric_memory, "_why_switched_off", lambda *_: None),
            (_symmetric_memory, "_SymmetricMemory", gpu),
            (backend, "SharedMemory", functools.partial(peer_memory.GpuMemory, device=cpu)),
            (backend, "machine_of", lambda device: tiles.Machine(small, programs=2)),
        ]:
            patches.enter_context(mock.patch.object(owner, name, replacement))
        opened = open_backend(cpu)
        for recorder in gpu.recorders():
            patches.enter_context(recorder)
        yield gpu, opened
