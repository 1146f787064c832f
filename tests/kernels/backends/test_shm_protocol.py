"""Every interleaving of three ranks through the protocol of `shm`.

The programs are recorded from the real `shm` backend, so the model cannot drift from the code.
"""

from collections import deque
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tp_layers.kernels.backends.shm import backend as shm
from tp_layers.kernels.backends.shm import protocol
from tp_layers.kernels.comm.call import Call

RANKS = 3


def record(rank, refusing=None, chunks=2):
    """What `rank` does to shared memory through a run of calls, as (action, whose, round)."""
    program = []

    def wait(address, value, seconds):
        program.append(("wait", (address - step._base) // protocol._PAGE, value))
        return True

    class Memory(bytearray):
        def __setitem__(self, where, text):
            program.append(("write", rank, step._round))

        def __getitem__(self, where):
            peer = where.start // protocol._PAGE
            program.append(("read", peer, step._round))
            return b"refused\0" if dropped and peer == refusing else step._description

    def segment(wire, header, share):
        return SimpleNamespace(memory=Memory(header + RANKS * share), share=share)

    wire = SimpleNamespace(rank=rank, size=RANKS, peers=[(rank + i) % RANKS for i in (1, 2)])
    flags = SimpleNamespace(
        wait=wait, publish=lambda _, value: program.append(("publish", rank, value))
    )
    with (
        mock.patch.object(protocol, "Segment", segment),
        mock.patch.object(protocol, "native", SimpleNamespace(lib=flags)),
        mock.patch.object(
            shm, "sum_parts", lambda *_: program.append(("read all", None, step._round))
        ),
    ):
        backend = shm.SharedMemoryBackend(wire, torch.device("cpu"))
        step, dropped = backend._step, False
        call = Call("op", torch.float32, (4,) * RANKS, 1, chunks)
        shard, whole = torch.zeros(4, 1), torch.zeros(4 * RANKS, 1)

        def is_shared(tensor):
            return tensor.data_ptr() - step.halves.data_ptr() in range(step.halves.numel())

        def consume(piece, start):
            if is_shared(piece):
                owners = range(start // 4, (start + len(piece) - 1) // 4 + 1)
                program.extend(("read", owner, step._round) for owner in owners)

        class Writes(TorchDispatchMode):
            """Sees whatever torch writes there, for the backend or for its callbacks."""

            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                if op._schema.is_mutable and is_shared((kwargs or {}).get("out", args[0])):
                    program.append(("write", rank, step._round))
                return op(*args, **kwargs or {})

        with Writes():
            backend.gather(call, shard, consume)
            if refusing is not None:
                dropped = True
                if rank == refusing:
                    backend.refuse("refused")
                else:
                    with pytest.raises(protocol.CommunicationError):
                        backend.gather(call, shard, consume)
                dropped = False
            backend.reduce_scatter(call, lambda piece, _: piece.zero_(), shard, None)
            if chunks == 1:  # which reads the workspace once more, after its gather
                gradient = SimpleNamespace(add=lambda gathered, _: consume(gathered, 0))
                weight = SimpleNamespace(multiply=lambda *_: None)
                backend.row_backward(call, shard, weight, whole, gradient)
            backend.all_reduce(call, lambda piece, _: piece.zero_(), whole, None)
    return program


def find_fault(programs, halves=2):
    """A state is each rank's position; counters and memory follow from it."""

    def latest(rank, position, action, half=None):
        done = (r for a, _, r in programs[rank][:position] if a == action)
        return max((r for r in done if half is None or r % halves == half), default=0)

    def is_stale(state, owner, round):
        unfinished = ("write", owner, round) in programs[owner][state[owner] :]
        return unfinished or latest(owner, state[owner], "write", round % halves) != round

    seen, frontier = set(), deque([(0,) * RANKS])
    while frontier:
        state, successors = frontier.popleft(), set()
        running = [rank for rank in range(RANKS) if state[rank] < len(programs[rank])]
        for rank in running:
            action, owner, round = programs[rank][state[rank]]
            if action == "wait" and latest(owner, state[owner], "publish") < round:
                continue
            owners = {"read": [owner], "read all": range(RANKS)}.get(action, [])
            if any(is_stale(state, owner, round) for owner in owners):
                return f"rank {rank} reads the wrong data in round {round}"
            # Layouts change between calls, so a write may land on any rank's part of the half.
            for other in range(RANKS) if action == "write" else ():
                ahead = programs[other][state[other] :]
                if any(
                    "read" in a and r < round and (round - r) % halves == 0 for a, _, r in ahead
                ):
                    return f"rank {rank} overwrites what rank {other} still reads"
            successors.add((*state[:rank], state[rank] + 1, *state[rank + 1 :]))
        if running and not successors:
            return "deadlock"
        frontier += successors - seen
        seen |= successors
    return None


@pytest.mark.parametrize("refusing, chunks", [(None, 1), (None, 2), (0, 2), (1, 1), (2, 2)])
def test_no_interleaving_goes_wrong(refusing, chunks):
    assert find_fault([record(rank, refusing, chunks) for rank in range(RANKS)]) is None


def test_planted_bugs_are_found():
    programs = [record(rank) for rank in range(RANKS)]
    assert "overwrites" in find_fault(programs, halves=1)
    without_a_wait = [step for step in programs[0] if step != ("wait", 2, 3)]
    assert "wrong data" in find_fault([without_a_wait, *programs[1:]])
    early = programs[0].index(("publish", 0, 1))
    copy_last = [*programs[0][: early - 1], *programs[0][early - 1 : early + 1][::-1]]
    assert "wrong data" in find_fault([copy_last + programs[0][early + 1 :], *programs[1:]])
    never_publishing = [step for step in programs[0] if step[0] != "publish"]
    assert find_fault([never_publishing, *programs[1:]]) == "deadlock"


def test_forgetting_to_catch_up_after_a_dropped_call_is_found():
    begin = protocol.Lockstep.begin

    def forgetful(self, *arguments):
        self._unheard = []
        return begin(self, *arguments)

    with mock.patch.object(protocol.Lockstep, "begin", forgetful):
        assert find_fault([record(rank, refusing=1) for rank in range(RANKS)]) is not None


def test_counters_may_wrap():
    from tp_layers.kernels.compute.native import lib

    flag = torch.zeros(2, dtype=torch.int32)
    lib.publish(flag.data_ptr(), 2**32 - 1)
    assert not lib.wait(flag.data_ptr(), 2**32, 0.01)
    lib.publish(flag.data_ptr(), 2**32)
    assert lib.wait(flag.data_ptr(), 2**32 - 1, 0) and lib.wait(flag.data_ptr(), 2**32, 0)
