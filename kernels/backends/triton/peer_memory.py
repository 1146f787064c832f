"""Memory of each rank that all ranks can write, and the streams that copy into it.

This is all that the host does differently for GPUs and for CPU ranks under the interpreter.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from tp_layers.kernels.backends.triton.protocol import MOST_RANKS
from tp_layers.kernels.comm.segment import Segment
from tp_layers.kernels.comm.symmetric_memory import SymmetricMemory, may_share_gpus
from tp_layers.kernels.comm.wire import Wire

Copies = list[tuple[Tensor, Tensor]]  # (target, source); each starts when the one before has ended


class PeerMemory:
    """The defaults suit a CPU, which finishes each step before the next is launched."""

    of_ranks: list[Tensor]  # bytes
    report: Tensor  # a Trouble for each peer, which kernels write and the host reads

    def follow(self) -> None:
        """Orders this call after the previous one."""

    def copy_beside(self, batches: Sequence[Copies]) -> None:
        """They start after all work so far, and overlap each other and what is launched next."""
        for copies in batches:
            _copy(copies)

    def join(self) -> None:
        """Orders what follows after those copies."""


class SharedMemory(PeerMemory):
    def __init__(self, wire: Wire, size: int) -> None:
        self._segment = Segment(wire, size)
        memory, share = self._segment.memory, self._segment.share
        with torch.inference_mode(False):
            self.of_ranks = list(torch.frombuffer(memory, dtype=torch.uint8).split(share))
            self.report = torch.zeros(MOST_RANKS, dtype=torch.int64, device="cpu")


class GpuMemory(PeerMemory):
    def __init__(self, wire: Wire, size: int, device: torch.device) -> None:
        # Our flags need no atomics on a peer's memory, so peer access over PCIe is enough.
        self._memory = SymmetricMemory(wire, device, size, barriers=False)
        self._shares_gpu = may_share_gpus()
        self.of_ranks = [self._memory.of_rank(r, (size,), torch.uint8) for r in range(wire.size)]
        with torch.inference_mode(False):
            self.report = torch.zeros(MOST_RANKS, dtype=torch.int64, device="cpu", pin_memory=True)
        # Two, so that one keeps the link busy while the other starts a copy or sets a flag.
        self._sides = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        self._forked: list[torch.cuda.Stream] = []

    def follow(self) -> None:
        self._memory.follow()

    def copy_beside(self, batches: Sequence[Copies]) -> None:
        # The copies must start before the kernel that waits. A graph's branches start in any
        # order, and a copy within one GPU is a kernel, so in those cases they finish before it.
        if self._shares_gpu or torch.cuda.is_current_stream_capturing():
            super().copy_beside(batches)
            return
        self._forked = self._sides[: len(batches)]
        for side in self._forked:
            side.wait_stream(torch.cuda.current_stream())
        for side, copies in zip(itertools.cycle(self._sides), batches):
            with torch.cuda.stream(side):
                _copy(copies)

    def join(self) -> None:
        while self._forked:
            torch.cuda.current_stream().wait_stream(self._forked.pop())


def _copy(copies: Copies) -> None:
    for target, source in copies:
        target.copy_(source)
