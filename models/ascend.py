"""Megatron on Ascend without MindSpeed.

torch_npu's `transfer_to_npu` maps `torch.cuda` to the NPU and NCCL to HCCL. This does the rest.
"""

import functools
import importlib
import os
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.kernels.import_hooks import after_import
from tp_layers.models import without_cuda
from tp_layers.models.overlay import Overlay

_REDUCTIONS = (
    (dist.ReduceOp.SUM, torch.sum),
    (dist.ReduceOp.AVG, torch.mean),
    (dist.ReduceOp.PRODUCT, torch.prod),
    (dist.ReduceOp.MIN, torch.amin),
    (dist.ReduceOp.MAX, torch.amax),
)


@functools.cache
def enable_megatron_on_ascend() -> None:
    """Call before Megatron is imported."""
    # Without this, get_device_capability gives None, which Megatron and torch both index.
    os.environ.setdefault("TORCH_NPU_DEVICE_CAPABILITY", "8.0")
    importlib.import_module("torch_npu.contrib.transfer_to_npu")
    without_cuda.prepare()
    _name_tensor_types_as_cuda()
    _all_reduce_fp64_on_the_host()
    # Where `get_device_arch_version` reads `major`, which an NPU's properties lack.
    for name in ("megatron.training.utils", "megatron.training.utils.common_utils"):
        after_import(name, _give_an_architecture)


def _name_tensor_types_as_cuda() -> None:
    """Megatron's optimizers and clipping compare `Tensor.type()` with "torch.cuda.FloatTensor"."""
    stock = torch.Tensor.type

    def type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return stock(self).replace("torch.npu.", "torch.cuda.")
        if isinstance(dtype, str):
            dtype = dtype.replace("torch.cuda.", "torch.npu.")
        return stock(self, dtype, *args, **kwargs)

    torch.Tensor.type = type  # type: ignore[assignment]


def _all_reduce_fp64_on_the_host() -> None:
    """`pretrain` all-reduces fp64 timestamps, which HCCL refuses before the Ascend 950.

    fp32 would round them to 128 s. So their bits are gathered as int64, and the host reduces them.
    """
    stock = dist.all_reduce

    @functools.wraps(stock)
    def all_reduce(
        tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
    ) -> Any:
        reduce = None
        if tensor.dtype == torch.float64 and tensor.is_cuda:  # which now means an NPU
            reduce = next((function for known, function in _REDUCTIONS if op == known), None)
        if reduce is None or dist.get_rank(group) < 0:
            return stock(tensor, op, group, async_op)
        bits = tensor.detach().cpu().flatten().contiguous().view(torch.int64).to(tensor.device)
        gathered = [torch.empty_like(bits) for _ in range(dist.get_world_size(group))]
        work = dist.all_gather(gathered, bits, group, async_op=True)
        work.wait()
        values = torch.stack(gathered).cpu().view(torch.float64)  # [ranks, elements]
        tensor.detach().copy_(reduce(values, 0).view(tensor.shape))
        return work if async_op else None

    dist.all_reduce = all_reduce


def _give_an_architecture(module: Any) -> None:
    def properties(device: Any = None) -> Overlay:
        # Below major 10 (Blackwell), Megatron would insist on CUDA_DEVICE_MAX_CONNECTIONS=1.
        return Overlay(torch.cuda.get_device_properties(torch.cuda.current_device()), major=10)

    module.torch = Overlay(torch, cuda=Overlay(torch.cuda, get_device_properties=properties))
