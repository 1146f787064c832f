"""A call repeated on made-up operands of its own shapes, to check and to time backends with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.peers import shorten
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import CommunicationError, PeerFailedError

Operands = Sequence[Tensor | None]

_TERMS = 16  # the nonzero terms of the longest sum, on average. bf16 counts exactly up to 256
_ROUNDED_ERROR = 0.08  # of the largest result. Two ways of rounding differ by much less


class Trial:
    """work(backend, call, *operands) may write to its operands, and may return tensors.

    The call's own operands are not touched. They could be all zeros or overflow, and prove nothing.
    """

    def __init__(
        self,
        wire: Wire,
        call: Call,
        work: Callable[..., Any],
        operands: Operands,
        restart: Callable[[str], None],
    ) -> None:
        self.wire = wire
        self._call = call
        self._work = work
        self._restart = restart
        self._operands = [None if t is None else torch.empty_like(t) for t in operands]
        self._tensors = [tensor for tensor in self._operands if tensor is not None]
        self.device = self._tensors[0].device
        self._expected: list[Tensor] | None = None

    def run(self, backend: Backend, chunks: int | None) -> list[Tensor]:
        """What the call returns."""
        result = self._work(backend, self._call._replace(chunks=chunks), *self._operands)
        if isinstance(result, Pending):
            result = result.wait()
        return [result] if isinstance(result, Tensor) else list(result or ())

    def why_wrong(self, backend: Backend, chunks: int | None) -> str | None:
        """The first rank's reason not to trust it, the same on all ranks."""
        if self._expected is None:
            reference = ReferenceBackend(self.wire, self.device)
            self._expected = [tensor.clone() for tensor in self._results(reference, None)]
        problem = None
        has_raised = False
        try:
            pairs = zip(self._results(backend, chunks), self._expected, strict=True)
            if not all(self._agrees(*pair) for pair in pairs):
                problem = "it differs from the reference"
        except Exception as error:
            if isinstance(error, CommunicationError) and not isinstance(error, PeerFailedError):
                raise
            problem = f"it raised {error!r}"
            has_raised = True
            self.wire.announce_failure(problem)  # CPU peers may be waiting for its data
        op = f"checking {backend.name}"
        vote = has_raised, problem and shorten(problem)
        votes = self.wire.exchange(op, vote, after_failures=True)
        if any(raised for raised, _ in votes) and self.wire.agreement is not None:
            self._restart(op)
        reasons = (f"{self.wire.name(rank)}: {why}" for rank, (_, why) in enumerate(votes) if why)
        return next(reasons, None)

    def prepare_timing(self) -> None:
        """On mostly zeros a GPU would draw less power, and multiply faster than in training."""
        self._expected = None
        generator = _generator(self.device, self.wire.rank)
        for tensor in self._tensors:
            tensor.normal_(generator=generator)

    def _results(self, backend: Backend, chunks: int | None) -> list[Tensor]:
        """From −1, 1 and mostly 0, so that sums are exact in any order. All operands count too."""
        longest = self.wire.size * max(max(tensor.shape) for tensor in self._tensors)
        density = min(0.5, math.sqrt(_TERMS / max(longest, 1)))
        generator = _generator(self.device, self.wire.rank)
        for tensor in self._tensors:
            if tensor.dim() == 1:  # a bias, of which an all-reduce needs the same on all ranks
                tensor.copy_(torch.arange(len(tensor), device=self.device) % 5)
            else:
                bound = 1 / (1 - density)
                tensor.uniform_(-bound, bound, generator=generator).trunc_()
        return self.run(backend, chunks) + self._tensors

    def _agrees(self, result: Tensor, expected: Tensor) -> bool:
        if not self._call.compress or result.shape != expected.shape or not expected.numel():
            return torch.equal(result, expected)
        return bool((result - expected).abs().max() <= _ROUNDED_ERROR * expected.abs().max())


def _generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
