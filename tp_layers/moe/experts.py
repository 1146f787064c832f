"""One rank's experts, however their framework stores them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.autograd import GradientSink, autocast
from tp_layers.kernels.compute.grouped_gemm import Matrices

# Takes [rows, features] and the router's weights [rows]. It has no parameters or randomness.
Activation = Callable[[Tensor, Tensor], Tensor]


class Projection(NamedTuple):
    """One linear layer of every expert."""

    weights: tuple[Tensor, ...]  # each expert's [out, in], or one tensor for all
    bias: Tensor | None = None  # [experts, out]
    sinks: Sequence[GradientSink] = ()  # one for each of `weights`, or none
    # Views that one tensor, or its gradient, as [experts, out, in].
    as_stack: Callable[[Tensor], Tensor] | None = None

    def matrices(self, tensors: Sequence[Tensor]) -> Matrices:
        """`tensors` are the weights, or like them."""
        return tensors if self.as_stack is None else self.as_stack(tensors[0])

    @property
    def shape(self) -> tuple[int, ...]:
        """[experts, out, in]"""
        if self.as_stack is None:
            return len(self.weights), *self.weights[0].shape
        return tuple(self.as_stack(self.weights[0].detach()).shape)

    def autocast(self) -> "Projection":
        if not torch.is_autocast_enabled(self.weights[0].device.type):
            return self
        bias = None if self.bias is None else autocast(self.bias)
        return self._replace(weights=tuple(map(autocast, self.weights)), bias=bias)


class Experts(NamedTuple):
    """For a token x with router weight p, an expert gives down(activation(up(x), p)).

    The activation multiplies by p, as `down`'s bias is. So combining is a plain sum.
    """

    up: Projection
    activation: Activation
    down: Projection
    weighs_input: bool = False  # p multiplies x instead, and is 1 from there on
