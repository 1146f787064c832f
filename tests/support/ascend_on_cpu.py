"""A stand-in for torch_npu whose NPU is the CPU. Megatron itself is loaded as it is.

Run as a script, it is the `tp-layers` command on such a machine.
"""

import functools
import importlib.machinery
import inspect
import os
import sys
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

from tp_layers.models import device
from tp_layers.models.megatron_cpu import cuda_on_cpu

_FACTORIES = "empty zeros ones full arange tensor randn rand eye empty_like zeros_like ones_like"


def install():
    device.best_device_type = lambda: "npu"
    stock_type = torch.Tensor.type

    def type(self, dtype=None, **options):
        if dtype is None:
            return stock_type(self).replace("torch.", "torch.npu.")
        return stock_type(self, dtype.replace(".npu", "") if isinstance(dtype, str) else dtype)

    torch.Tensor.type = type
    sys.meta_path.append(_TorchNpu)


class _TorchNpu:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.startswith("torch_npu"):
            return importlib.machinery.ModuleSpec(name, _TorchNpu, is_package=True)
        return None

    @staticmethod
    def create_module(spec):
        return ModuleType(spec.name)

    @staticmethod
    def exec_module(module):
        if module.__name__.endswith("transfer_to_npu"):
            _transfer_to_npu()


def _transfer_to_npu():
    """It redirects torch.cuda, device arguments and NCCL, and makes `is_cuda` true."""
    import torch._dynamo  # it looks at torch.cuda as it loads

    for name, value in vars(cuda_on_cpu).items():
        if not name.startswith("__") and hasattr(torch.cuda, name) and name != "torch":
            if inspect.isfunction(value):  # dynamo refuses one function under two of these names
                value = _replacing(value, "cuda", "cpu")
            setattr(torch.cuda, name, value)
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(name="Ascend910B3")
    capability = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY")
    torch.cuda.get_device_capability = lambda device=None: (
        capability and tuple(map(int, capability.split(".")))
    )
    for owner, names in ((torch, _FACTORIES.split()), (torch.Tensor, ["to"])):
        for name in names:
            setattr(owner, name, _replacing(getattr(owner, name), "cuda", "cpu"))
    dist.init_process_group = _replacing(dist.init_process_group, "nccl", "gloo")
    refuse_what_hccl_refuses()
    torch._C._accelerator_emptyHostCache = lambda: None  # it raises without an accelerator
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.Tensor.is_cuda = property(lambda self: True)


def refuse_what_hccl_refuses():
    """As torch_npu's ProcessGroupHCCL before the Ascend 950. It widens bool and uint8 itself."""
    integers = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    dtypes = (*integers, torch.float16, torch.bfloat16, torch.float32)
    bitwise = (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR)

    def checking(stock):
        @functools.wraps(stock)
        def collective(*args, **kwargs):
            given = inspect.signature(stock).bind(*args, **kwargs).arguments
            tensor = next(iter(given.values()))
            if tensor.dtype not in dtypes:
                raise RuntimeError(f"HCCL {stock.__name__}: Unsupported data type {tensor.dtype}")
            if "op" in given and given["op"] in bitwise:
                raise RuntimeError(f"Cannot use {given['op']} with HCCL")
            return stock(*args, **kwargs)

        return collective

    for name in ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor"):
        setattr(dist, name, checking(getattr(dist, name)))


def _replacing(function, old, new):
    def swap(value):
        is_old = isinstance(value, str | torch.device) and str(value).startswith(old)
        return new if is_old else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(swap, args), **{name: swap(v) for name, v in kwargs.items()})

    return call


if __name__ == "__main__":
    install()
    from tp_layers.recipes.cli import main

    main()
