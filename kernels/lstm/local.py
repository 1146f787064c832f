"""A layer's whole recurrence on one rank, in stages between which transfers can start."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from tp_layers.kernels.compute.gemm import matmul
from tp_layers.kernels.lstm.backward import Gradients, through_time
from tp_layers.kernels.lstm.cell import TORCH_ORDER
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace, after, before

Key = tuple[int, str]  # a direction, and a parameter's name without its suffix
Weights = dict[Key, Tensor]


class Kernel(ABC):
    """Runs some `directions` of one layer, on x [T, B, I]. T and B may be 0.

    States are [directions, B, width], and those that are returned may be wider than x's dtype.
    Forward pushes what it saves onto `tape`, and another instance pops it in backward.
    `lengths` [B] lie between 0 and T, and x is 0 past them.
    """

    def __init__(
        self, x: Tensor, directions: range, lengths: Tensor | None, tape: list[Tensor] | None
    ) -> None:
        self.x, self.directions, self.lengths, self.tape = x, directions, lengths, tape

    @abstractmethod
    def project(self, weights: Weights) -> None:
        """Takes weight_ih and the biases."""

    @abstractmethod
    def recur(self, weights: Weights, h0: Tensor, c0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Takes weight_hh and weight_hr. Returns y [T, B, directions × P], h_n and c_n."""

    @abstractmethod
    def recur_grad(
        self, weights: Weights, others: Callable[[], Weights], dy: Tensor, dh: Tensor, dc: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns δh0 and δc0. `others` waits for the weights that `project` took."""

    @abstractmethod
    def weight_grad(self, key: Key) -> Tensor: ...

    @abstractmethod
    def input_grad(self, weights: Weights) -> Tensor:
        """Takes the weights that `project` took."""


def joined(tensors: Collection[Tensor], dim: int = 0) -> Tensor:
    return next(iter(tensors)) if len(tensors) == 1 else torch.cat(list(tensors), dim)


class OwnKernel(Kernel):
    """One GEMM for the input and for each gradient, around `single_layer_lstm`'s time loop."""

    def project(self, weights: Weights) -> None:
        self._projected = []
        for d in self.directions:
            w_ih, bias = weights[d, "weight_ih"], weights.get((d, "bias_ih"))
            bias = None if bias is None else bias + weights[d, "bias_hh"]
            self._projected.append(gates := self.x.new_empty(*self.x.shape[:2], len(w_ih)))
            matmul(self.x.flatten(0, 1), w_ih.T, gates.flatten(0, 1), bias)

    def recur(self, weights: Weights, h0: Tensor, c0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ys, hs, cs, padded = [], [], [], self._padded()
        for d, h, c in zip(self.directions, h0, c0, strict=True):
            trace = Trace.around(self._projected.pop(0), h.shape[1])
            cs.append(_loop(weights, d, padded).forward(trace.gates, h, c, trace))
            hs.append(trace.h[0 if d else -1])
            ys.append(after(trace.h, d == 1))
            if self.tape is not None:
                self.tape += trace
        y = joined(ys, 2)
        return y if padded is None else y.masked_fill(padded, 0), torch.stack(hs), torch.stack(cs)

    def recur_grad(
        self, weights: Weights, others: Callable[[], Weights], dy: Tensor, dh: Tensor, dc: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self.tape is not None
        padded = self._padded()
        self._traces: dict[int, Trace] = {}
        self._grads: dict[int, Gradients] = {}
        self._bias_grads: dict[int, Tensor] = {}
        dys = dy.tensor_split(len(self.directions), 2)
        for at, d in reversed(list(enumerate(self.directions))):
            self._traces[d] = Trace(*self.tape[-4:])
            del self.tape[-4:]
            loop = _loop(weights, d, padded)
            self._grads[d] = through_time(loop, self._traces[d], dys[at], dh[at], dc[at])
        grads = [self._grads[d] for d in self.directions]
        return torch.stack([g.h0 for g in grads]), torch.stack([g.c0 for g in grads])

    def weight_grad(self, key: Key) -> Tensor:
        d, name = key
        grads = self._grads[d]
        if name.startswith("bias"):  # both have the same
            if d not in self._bias_grads:
                self._bias_grads[d] = grads.of_bias()
            return self._bias_grads[d]
        if name == "weight_hr":
            return grads.of_projection(self._traces[d], TORCH_ORDER)
        return grads.of_weight(self.x if name == "weight_ih" else before(self._traces[d].h, d == 1))

    def input_grad(self, weights: Weights) -> Tensor:
        dx = self.x.new_empty(self.x.shape)
        for at, d in enumerate(self.directions):
            dgates = self._grads[d].gates.flatten(0, 1)
            matmul(dgates, weights[d, "weight_ih"], dx.flatten(0, 1), None, at > 0)
        return dx

    def _padded(self) -> Tensor | None:
        if self.lengths is None:
            return None
        times = torch.arange(len(self.x), device=self.x.device)
        return (times[:, None] >= self.lengths.to(self.x.device))[..., None]


def _loop(weights: Weights, direction: int, padded: Tensor | None) -> TimeLoop:
    w_hh, w_hr = weights[direction, "weight_hh"], weights.get((direction, "weight_hr"))
    return TimeLoop(w_hh, w_hr, padded, TORCH_ORDER, direction == 1)
