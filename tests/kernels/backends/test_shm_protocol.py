"""Every interleaving of three ranks through the protocol of `shm`, with transfers left open.

What each rank does to shared memory is recorded from the real code, so the model cannot drift.
"""

import contextlib
import functools
import os
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tp_layers.kernels import RankMismatchError
from tp_layers.kernels.backends.shm import backend as shm
from tp_layers.kernels.comm import board
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute import native
from tp_layers.kernels.runtime.group import group_of

from interleavings import Kernel, Read, Signal, Wait, Write, find_fault
from open_transfers import Transfer, interleave
from ranks import run_ranks

RANKS = 3
ROW_BYTES = 256  # of every transfer here, so a row is the unit of memory


class Recorder(TorchDispatchMode):
    """A word is a row of the workspace, or an offset in one of the group's successive boards."""

    def __init__(self, communicator):
        super().__init__()
        self.wire, self.program, self.exchanges, self.boards = communicator.wire, [], 0, []
        backend = communicator.backends.open(shm.SharedMemoryBackend, torch.device("cpu"))
        self.memory = backend._rounds.memory

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        for index, tensor in enumerate(() if op.is_view else tree_leaves(args)):
            if torch.is_tensor(tensor) and tensor.numel():
                first = tensor.data_ptr() - self.memory.data_ptr()
                if 0 <= first < len(self.memory):
                    rows = range(first // ROW_BYTES, (first + tensor.nbytes) // ROW_BYTES)
                    action = Write if op._schema.is_mutable and index == 0 else Read
                    self.program.append(action(frozenset(rows)))
        return op(*args, **kwargs or {})

    def word(self, offset):
        if self.wire.board not in self.boards:
            self.boards.append(self.wire.board)
        return frozenset([(len(self.boards), offset)])

    def patches(self):
        lib, add = native.lib, self.program.append
        read, write, exchange = board.Board._read, board.Board._write, Wire.exchange

        def publish(address, value):
            add(Signal(self.word(address - self.wire.board._base), value))
            lib.publish(address, value)

        def wait(address, value, seconds):
            if (reached := lib.wait(address, value, seconds)) and seconds:
                add(Wait(self.word(address - self.wire.board._base), value))
            return reached

        def barrier(wire, op, value, **options):
            answers = exchange(wire, op, value, **options)
            self.exchanges += 1
            add(Signal(frozenset([("gloo", wire.rank)]), self.exchanges))
            add(Wait(frozenset(("gloo", peer) for peer in wire.peers), self.exchanges))
            return answers

        def sum_parts(out, parts, bias):
            out.copy_(functools.reduce(torch.add, parts))

        flags = SimpleNamespace(lib=SimpleNamespace(publish=publish, wait=wait), WHY_MISSING=None)
        return [
            mock.patch.object(board, "native", flags),
            mock.patch.multiple(
                board.Board,
                _read=lambda b, at, *size: add(Read(self.word(at))) or read(b, at, *size),
                _write=lambda b, at, text: add(Write(self.word(at))) or write(b, at, text),
            ),
            mock.patch.object(Wire, "exchange", barrier),
            mock.patch.object(shm, "sum_parts", sum_parts),
            self,
        ]


def record(seed):
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "0.25"
    groups = [group_of(None, "shm", chunks) for chunks in (None, None, 2)]
    group, shared = groups[0], random.Random(seed)
    own = random.Random(seed * RANKS + dist.get_rank())
    recorder = Recorder(group.communicator)
    with contextlib.ExitStack() as stack:
        for patch in recorder.patches():
            stack.enter_context(patch)
        interleave(groups, 30, shared, own, longest=600)
        for refuses in (False, True):
            earlier = Transfer(group, "gather", [5] * RANKS)
            if refuses and group.rank == seed % RANKS:
                group.refuse(ValueError("planted"))
            else:
                with pytest.raises(RankMismatchError):
                    Transfer(group, "gather", [90] * RANKS, details=str(group.rank)).check()
            interleave(groups, 8, shared, own, longest=600)
            earlier.check()
    return recorder.program


def fault_in(programs):
    return find_fault([[Kernel("its thread", "program", [program])] for program in programs])


@pytest.mark.parametrize("seed", range(3))
def test_no_interleaving_goes_wrong(seed):
    assert fault_in(run_ranks(RANKS, record, seed=seed)) is None


def test_planted_bugs_are_found():
    programs = run_ranks(RANKS, record, seed=0)

    def on(counter, action, kind):
        offsets = [
            word[1] for word in action.words if isinstance(word, tuple) and word[0] != "gloo"
        ]
        return isinstance(action, kind) and any(at % board._PAGE == counter for at in offsets)

    def without(kind, counter):
        return [[a for a in programs[0] if not on(counter, a, kind)], *programs[1:]]

    def one_step_early(counter):
        program = list(programs[0])
        for at, action in enumerate(programs[0]):
            if on(counter, action, Signal):
                program[at - 1], program[at] = program[at], program[at - 1]
        return [program, *programs[1:]]

    for counter in (board._ANNOUNCED, board.PUBLISHED, board.RELEASED):
        assert "race" in fault_in(without(Wait, counter))
        assert "race" in fault_in(one_step_early(counter))
        assert "deadlock" in fault_in(without(Signal, counter))


def test_counters_may_wrap():
    lib, flag = native.lib, torch.zeros(2, dtype=torch.int32)
    lib.publish(flag.data_ptr(), 2**32 - 1)
    assert not lib.wait(flag.data_ptr(), 2**32, 0.01)
    lib.publish(flag.data_ptr(), 2**32)
    assert lib.wait(flag.data_ptr(), 2**32 - 1, 0) and lib.wait(flag.data_ptr(), 2**32, 0)
