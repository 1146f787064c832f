"""The backward pass of one direction of one layer, for every route and for the single-layer op.

    δW_ih = δgatesᵀ X    δW_hh = δgatesᵀ H_before    δW_hr = δHᵀ (o tanh c)    δb = Σ δgates

The shapes are in time_loop.py.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.kernels import ops
from tp_layers.kernels.compute.gemm import accumulation_dtype
from tp_layers.kernels.lstm.cell import split_gates
from tp_layers.kernels.lstm.time_loop import TimeLoop, Trace


class Gradients(NamedTuple):
    """What the time loop leaves, from which each weight's gradient is one GEMM."""

    gates: Tensor
    h0: Tensor  # this rank's block, in fp32 at least, as c0's is
    c0: Tensor
    h_whole: Tensor  # [T, B, P] with a projection, and otherwise empty

    def of_weight(self, input: Tensor) -> Tensor:
        """Of the weight that took `input` [T, B, features] to the gates."""
        return _product(self.gates, input)

    def of_projection(self, trace: Trace, forget: int) -> Tensor:
        return _product(self.h_whole, split_gates(trace.gates, forget)[3] * trace.tanh_c)

    def of_bias(self) -> Tensor:
        return self.gates.flatten(0, 1).sum(0)


def through_time(
    loop: TimeLoop,
    trace: Trace,
    dy: Tensor,
    dh_n: Tensor,
    dc_n: Tensor,
    run: Callable[..., None] = TimeLoop.backward,
) -> Gradients:
    """From this rank's blocks of δy, δh_n and δc_n, which stay as they are. `trace.h` is not read.

    Outside a call of the communicator, `run` must be `recurrence.run_backward`.
    """
    wide = accumulation_dtype(dy.dtype)
    steps, batch, _ = dy.shape
    if loop.padded is not None:
        dy = dy.masked_fill(loop.padded, 0)
    dh = dh_n.to(wide, memory_format=torch.contiguous_format, copy=True)
    dc = dc_n.to(wide, memory_format=torch.contiguous_format, copy=True)
    dgates = dy.new_empty(trace.gates.shape)
    dh_whole = dy.new_empty(0 if loop.w_hr is None else steps, batch, loop.w_hh.shape[1])
    run(loop, trace.gates, trace.c, trace.tanh_c, dy, dh, dc, dgates, dh_whole)
    return Gradients(dgates, dh, dc, dh_whole)


def _product(grad_output: Tensor, input: Tensor) -> Tensor:
    grad = input.new_empty(grad_output.shape[2], input.shape[2])
    ops.weight_grad(grad_output.flatten(0, 1), input.flatten(0, 1), grad, False)
    return grad
