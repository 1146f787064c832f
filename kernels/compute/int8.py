"""Rows in 8 bits, on a CPU or with torch's own kernels on any device.

A row is cut into blocks of 64 values, the last one padded with zeros. Each block x is rotated by a
matrix R of ±1 with R Rᵀ = 64 I, and then rounded:

    y = x R / 64        scale = max |y| / 127, rounded up to bf16        codes = round(y / scale)
    x ≈ scale × codes Rᵀ

The rotation spreads an outlier over its whole block, so it costs its neighbours an eighth of the
precision that it otherwise would. Unpacking is exact in fp32, so every implementation and every
rank gets the same bits from the same bytes. A block with an Inf or a NaN gets the scale NaN.

A packed row is all of its codes, then all of its scales: 66 bytes for each block.
"""

import torch
from torch import Tensor

from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.compute import native
from tp_layers.kernels.compute.gemm import accumulation_dtype

BLOCK = 64


def packed_width(width: int) -> int:
    return (width + BLOCK - 1) // BLOCK * (BLOCK + 2)


def largest_value(dtype: torch.dtype) -> float:
    """Unpacked values are clamped to this, so that rounding makes no Inf of a finite one."""
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def pack(values: Tensor, packed: Tensor) -> None:
    """values [rows, width] -> packed [rows, packed width] in int8. Both are contiguous."""
    if native.handles(values):
        native.lib.pack_int8(values, packed, torch.get_num_threads())
        return
    codes, scales = _fields(packed)
    x = torch.nn.functional.pad(values.float(), (0, -values.shape[1] % BLOCK))
    y = _rotated(x, _rotation(x.device) / BLOCK).view(codes.shape)
    peak = y.abs().amax(-1, keepdim=True)
    bits = (peak * (1 / 127)).view(torch.int32).add_(0xFFFF).bitwise_and_(~0xFFFF)
    scale = bits.view(torch.float32).clamp_(min=torch.finfo(torch.float32).tiny)
    codes.copy_(y.div_(scale).round_())
    scales.copy_(scale.masked_fill_(~peak.isfinite(), torch.nan))


def unpack(terms: Tensor, out: Tensor, own: Tensor | None, bias: Tensor | None) -> None:
    """out [rows, width] = own + terms [count, rows, packed width] in their order + bias.

    The sum is taken in fp32, and rounded once. `own` may be `out`. Each matrix is contiguous.
    """
    if native.handles(out):
        threads = torch.get_num_threads()
        native.lib.unpack_int8(out, terms, len(terms), terms.stride(0), own, bias, threads)
        return
    codes, scales = _fields(terms)
    x = _rotated(codes.float(), _rotation(out.device).T).view(codes.shape).mul_(scales)
    largest = largest_value(out.dtype)
    values = x.clamp_(-largest, largest).flatten(-2)[..., : out.shape[1]]
    total, *others = (part for part in (own, *values, bias) if part is not None)
    total = total.to(accumulation_dtype(out.dtype), copy=own is not None)
    for part in others:
        total += part
    out.copy_(total)


def _fields(packed: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the codes [..., blocks, 64] and the scales [..., blocks, 1]."""
    end = packed.shape[-1] // (BLOCK + 2) * BLOCK
    scales = packed.view(torch.bfloat16)[..., end // 2 :, None]
    return packed[..., :end].unflatten(-1, (-1, BLOCK)), scales


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    blocks = x.reshape(-1, BLOCK)
    return torch.mm(blocks, rotation, out=torch.empty_like(blocks))  # `out` keeps autocast away


_rotations: dict[torch.device, Tensor] = {}


def _rotation(device: torch.device) -> Tensor:
    """Hadamard's matrix with some rows negated, so that equal values are spread out too.

    Its columns are in the order in which the native code fills the bytes of its words.
    """
    if (rotation := _rotations.get(device)) is None:
        index = torch.arange(BLOCK, device=device)
        row, column = index[:, None], index % 4 * 16 + index // 4
        bits = (row & column) ^ (row & (row // 8))
        parity = torch.stack([bits // 2**place for place in range(6)]).sum(0) % 2
        rotation = 1 - 2 * parity.float()
        if not is_capturing(device):  # a graph computes nothing until it is replayed
            _rotations[device] = rotation
    return rotation
