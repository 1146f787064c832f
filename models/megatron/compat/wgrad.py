"""Stands in for apex's kernel, without which Megatron refuses `gradient_accumulation_fusion`."""

from types import SimpleNamespace

import torch
from megatron.core.tensor_parallel import layers
from torch import Tensor


def is_missing() -> bool:
    return not layers._grad_accum_fusion_available


def provide_kernel(is_available: bool) -> bool:
    # The kernel is never taken back: models that were built meanwhile go on calling it.
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate
    )
    return True


def _accumulate(input: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
    """main_grad += grad_outputᵀ input, for stock's forward. It uses none of our kernels."""
    input = input.flatten(0, -2)
    grad_output = grad_output.flatten(0, -2)
    if main_grad.dtype == input.dtype:
        main_grad.addmm_(grad_output.T, input)
    elif input.device.type == "cuda":  # one GEMM that adds in fp32, which is what apex launches
        torch.addmm(main_grad, grad_output.T, input, out_dtype=main_grad.dtype, out=main_grad)
    else:  # what stock's DDP does with the fusion off
        main_grad += grad_output.T @ input
