"""`compress="int8"`: what the transports do to a matrix just before it leaves and after it arrives.

compute/int8.py has the format. On a GPU each direction is one Triton kernel.
"""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.comm.call import COMPRESSIBLE, Call
from tp_layers.kernels.compute import int8
from tp_layers.kernels.errors import warn_once


def applies(op: str, dtype: torch.dtype, width: int) -> bool:
    """Packing would lengthen a very narrow row."""
    return op in COMPRESSIBLE and int8.packed_width(width) < width * dtype.itemsize


def on_the_wire(call: Call) -> Call:
    """The exact call that moves a compressed call's bytes."""
    width = int8.packed_width(call.width)
    return Call(call.op, torch.int8, call.splits, width, call.chunks, call.by_rank)


def new_packed(like: Tensor, *rows: int) -> Tensor:
    return like.new_empty(*rows, int8.packed_width(like.shape[1]), dtype=torch.int8)


def pack(values: Tensor, packed: Tensor | None = None) -> Tensor:
    packed = new_packed(values, len(values)) if packed is None else packed
    if values.numel():
        _kernels(values).pack(values.contiguous(), packed)
    return packed


def unpack(packed: Tensor, out: Tensor) -> Tensor:
    return unpack_sum(packed[None], out, None, None)


def unpack_sum(terms: Tensor, out: Tensor, own: Tensor | None, bias: Tensor | None) -> Tensor:
    """out = own + terms [count, rows, packed width] + bias. `own` is not packed."""
    if out.numel():
        _kernels(out).unpack(terms, out, own, bias)
    return out


_on_gpus: dict[tuple[torch.device, torch.dtype], ModuleType] = {}


def _kernels(values: Tensor) -> ModuleType:
    """Ranks need not agree on this, since all kernels share the format."""
    device, dtype = key = values.device, values.dtype
    if device.type != "cuda" or dtype == torch.float64:
        return int8
    if key not in _on_gpus and not is_capturing(device):
        try:
            _on_gpus[key] = _checked_triton_kernels(device, dtype)
        except Exception as error:  # no Triton, no compiler for it, or a GPU that it cannot serve
            warn_once(f"packing int8 with torch's slower kernels: Triton's gave {error!r}")
            _on_gpus[key] = int8
    return _on_gpus.get(key, int8)


def _checked_triton_kernels(device: torch.device, dtype: torch.dtype) -> ModuleType:
    """They must read and write what torch's kernels do."""
    ours = importlib.import_module("tp_layers.kernels.compute.triton.int8")
    values = torch.arange(5 * 200, device=device).view(5, 200).square().sin().to(dtype)
    packed, (theirs, out) = new_packed(values, 1, 5), values.new_empty(2, *values.shape)
    ours.pack(values, packed[0])
    ours.unpack(packed, out, None, None)
    int8.unpack(packed, theirs, None, None)
    if not (torch.equal(out, theirs) and torch.allclose(out, values, rtol=0, atol=0.04)):
        raise ArithmeticError("wrong numbers in a self-check")
    return ours
