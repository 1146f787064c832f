"""Megatron on a CPU.

Megatron names CUDA in hundreds of places. Changing torch to suit them would break torch.compile
and mislead every other library in the process. So Megatron's own modules are rewritten as they
load: the string "cuda" becomes "cpu", and the name `cuda` becomes `cuda_on_cpu`, under which
torch gains a stand-in and tensors and modules gain a method that does nothing. Nothing that
torch already has is changed.

That is safe only for code in which "cuda" always means the device. For the user's own code, see
user_code.py.
"""

import logging
import re
import sys
from types import CodeType
from typing import Any

import torch

from tp_layers.kernels.import_hooks import after_import, rewrite_imports
from tp_layers.models import without_cuda
from tp_layers.models.megatron.compat import repairs
from tp_layers.models.megatron_cpu import cuda_on_cpu
from tp_layers.models.overlay import Overlay

_NAMES = {"cuda": "cuda_on_cpu", "torch.cuda": "torch.cuda_on_cpu"}
_DEVICE = re.compile(r"cuda(:\d*)?")
_TENSOR_TYPE = re.compile(r"torch\.cuda\.(\w+Tensor)")

_enabled = False


def enable_megatron_on_cpu() -> None:
    """Lets Megatron, stock or patched, run on CPU ranks over gloo. Call it before importing it."""
    global _enabled
    if _enabled:
        return
    if "megatron.core" in sys.modules:
        raise RuntimeError("call enable_megatron_on_cpu() before megatron.core is imported")
    _enabled = True

    sys.modules["torch.cuda_on_cpu"] = cuda_on_cpu
    sys.modules["torch.cuda_on_cpu.nvtx"] = cuda_on_cpu.nvtx  # type: ignore[assignment]
    sys.modules["torch.cuda_on_cpu.random"] = cuda_on_cpu.random  # type: ignore[assignment]
    vars(torch)["cuda_on_cpu"] = cuda_on_cpu
    for owner in (torch.Tensor, torch.nn.Module):
        owner.cuda_on_cpu = lambda self, *args, **kwargs: self  # type: ignore[union-attr]
    without_cuda.prepare()
    rewrite_imports(without_cuda.is_megatrons, lambda code, _: for_cpu(code))

    after_import("megatron.core.tensor_parallel.mappings", _list_split_sizes)
    after_import("megatron.core", lambda _: repairs.install("cpu"))
    after_import(
        "megatron.core.models.common.embeddings.rotary_pos_embedding", _ignore_device_index
    )
    after_import("megatron.core.transformer.moe.moe_utils", _define_missing_gemm)
    after_import("megatron.training.kernel_warmup", _warm_up_without_a_gpu)
    # Megatron warns when the CPU's generator moves inside a fork of the GPU's. Here they are one.
    logging.getLogger("megatron.core.tensor_parallel.random").addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def for_cpu(code: CodeType) -> CodeType:
    names = tuple(_NAMES.get(name, name) for name in code.co_names)
    return code.replace(co_names=names, co_consts=tuple(map(_constant_for_cpu, code.co_consts)))


def _constant_for_cpu(value: object) -> object:
    if isinstance(value, CodeType):
        return for_cpu(value)
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_constant_for_cpu, value))
    if isinstance(value, str) and _DEVICE.fullmatch(value):
        return value.replace("cuda", "cpu")
    if isinstance(value, str) and (match := _TENSOR_TYPE.fullmatch(value)):
        return f"torch.{match[1]}"
    return value


def _list_split_sizes(mappings: Any) -> None:
    """The MoE dispatcher's split sizes stay tensors on a CPU, and all-to-all wants lists."""
    stock = mappings._AllToAll.forward

    def forward(ctx: Any, group: Any, input: torch.Tensor, *rest: Any) -> torch.Tensor:
        return stock(ctx, group, input, *(r.tolist() if torch.is_tensor(r) else r for r in rest))

    mappings._AllToAll.forward = staticmethod(forward)


def _ignore_device_index(rotary: Any) -> None:
    """That module calls torch.device("cuda", current_device()), where the index must be an int."""
    rotary.torch = Overlay(torch, device=lambda kind, index=None: torch.device(kind))


def _warm_up_without_a_gpu(warmup: Any) -> None:
    """That module has torch fork the GPU's generator, and then free pinned memory."""
    random = Overlay(torch.random, fork_rng=lambda devices: torch.random.fork_rng([]))
    memory = Overlay(torch.accelerator.memory, empty_host_cache=lambda: None)
    accelerator = Overlay(torch.accelerator, memory=memory)
    warmup.torch = Overlay(torch, random=random, accelerator=accelerator)


def _define_missing_gemm(moe_utils: Any) -> None:
    """That module reads this name, but defines it only when Transformer Engine is installed."""
    vars(moe_utils).setdefault("te_general_gemm", None)
