"""The local matmul, by the fastest route for this device, dtype and shape.

The route follows from the hardware and the sizes, never from a timing, so a resumed run
computes the bits that the first one would have.
"""

import functools
import time
import weakref
from collections import deque

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat, tracks
from tp_layers.kernels.compute import native

LOW_PRECISION = (torch.float16, torch.bfloat16)

_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16"),
}
# For each dtype, the instruction sets with which our GEMM beats torch's even though the CPU
# supports the dtype. Not on Intel's CPUs: there torch uses Intel's libraries, and AMX.
_FASTER_THAN_TORCH = {
    torch.float32: ("avx2", "avx512", "avx512_bf16"),
    torch.bfloat16: ("avx512_bf16",),
    torch.float16: (),
}
_active_modes = torch_compat.optional("active_dispatch_modes", lambda: 0)
_FEWEST_ROWS = 8  # below this, torch's matrix-vector kernels beat packing
_REUSED_PACKING_FLOATS = 2 << 20
# Packing buffers whose Weights are gone. Reusing one is faster than touching fresh pages.
_spare_buffers: deque[Tensor] = deque(maxlen=4)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in LOW_PRECISION else dtype


@functools.cache
def cpu_must_widen(dtype: torch.dtype) -> bool:
    """Without instructions for a 16-bit dtype, torch.mm is 5 to 100 times slower than fp32."""
    if dtype not in LOW_PRECISION:
        return False
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in _INSTRUCTIONS[dtype])
    return not (has_instructions and torch.backends.mkldnn.is_available())


def takes_native_route(operand: Tensor, rows: int) -> bool:
    if not native.handles(operand) or _active_modes():  # a FLOP counter sees only torch's GEMM
        return False
    return is_native_faster(operand.dtype, rows)


def is_native_faster(dtype: torch.dtype, rows: int) -> bool:
    if native.lib is None or dtype not in _FASTER_THAN_TORCH:
        return False
    return cpu_must_widen(dtype) or (
        rows >= _FEWEST_ROWS
        and not native.lib.INTEL
        and native.lib.instruction_set() in _FASTER_THAN_TORCH[dtype]
    )


def _ran_natively(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, packed: Tensor | None
) -> bool:
    """False, with nothing done, for empty matrices and for memory that it would misread."""
    if a.is_neg() or b.is_neg() or out.is_neg():  # the sign is in a flag, not in the memory
        return False
    if bias is not None and (bias.is_neg() or not bias.is_contiguous()):
        return False
    start = 0 if tracks.spans is None else time.time_ns()
    has_run = native.lib.gemm(a, b, out, bias, packed, accumulate, torch.get_num_threads())
    if start and has_run:
        tracks.note("GEMMs", f"{a.shape[0]}x{a.shape[1]}x{b.shape[1]}", start)
    return has_run


def _deliver(product: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        out.add_(product)
    else:
        out.copy_(product)


def _torch_matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
    if accumulate:
        torch.addmm(out if bias is None else out + bias, a, b, out=out)
    elif bias is None:
        torch.mm(a, b, out=out)
    else:
        torch.addmm(bias, a, b, out=out)


def _matmul_into_fp32(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool
) -> None:
    """16-bit factors, whose product is never rounded to 16 bits. The CPU lacks these overloads."""
    if accumulate:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        torch.mm(a, b, out_dtype=out.dtype, out=out)
    if bias is not None:
        out += bias


def _matmul_in_tiles(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool, dtype: torch.dtype
) -> None:
    """Multiplies in `dtype`, converting a tile at a time so that no whole copy is made."""
    tile = 1024 if a.is_cpu else 4096
    for j in range(0, out.shape[1], tile):
        b_tile = b[:, j : j + tile].to(dtype)
        bias_tile = None if bias is None else bias[j : j + tile].to(dtype)
        for a_tile, out_tile in zip(a.split(tile), out[:, j : j + tile].split(tile), strict=True):
            product = b_tile.new_empty(out_tile.shape)
            _torch_matmul(a_tile.to(dtype), b_tile, product, bias_tile, accumulate=False)
            _deliver(product, out_tile, accumulate)


def matmul(
    a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
) -> None:
    """out[m, n] (+)= a[m, k] b[k, n] + bias[n]. `out` may have another dtype."""
    if takes_native_route(a, a.shape[0]) and _ran_natively(a, b, out, bias, accumulate, None):
        return
    if a.is_cpu and cpu_must_widen(a.dtype):
        _matmul_in_tiles(a, b, out, bias, accumulate, torch.float32)
    elif out.dtype == a.dtype:
        _torch_matmul(a, b, out, bias, accumulate)
    elif a.device.type in ("cuda", "npu") and out.dtype == accumulation_dtype(a.dtype):
        _matmul_into_fp32(a, b, out, bias, accumulate)
    else:
        _matmul_in_tiles(a, b, out, bias, accumulate, a.dtype)


def batched_matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None) -> None:
    """out[i] = a[i] b + bias, in one launch. cuBLAS takes any distance between the matrices."""
    torch.bmm(a, b.expand(len(a), -1, -1), out=out)
    if bias is not None:
        out += bias


class Weight:
    """A right factor [k, n] that is applied to `rows` rows in all, perhaps a piece at a time.

    A CPU GEMM first packs its right factor, which for a thin piece costs as much as the
    product. So the first piece that is not the whole packs it for all that follow, and the
    matrix must not change after that.
    """

    def __init__(self, matrix: Tensor, rows: int, *, own_memory: bool = False) -> None:
        """Without `own_memory`, it packs only what fits a buffer that it borrows while it lives."""
        self.matrix = matrix
        self._rows = rows
        self._own_memory = own_memory
        self._may_pack = matrix.is_cpu and matrix.numel() > 0
        self._packed: Tensor | None = None

    def multiply(
        self, a: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        """out = a matrix + bias, or with `accumulate` out += a matrix + bias."""
        if a.ndim == 3:
            self._multiply_blocks(a, out, bias)
            return
        if self._may_pack and 0 < a.shape[0] < self._rows:
            self._may_pack = False
            self._packed = self._pack(a.shape[0])
        packed = self._packed
        if packed is not None and packed.is_mkldnn:
            with torch.autocast("cpu", enabled=False):
                product = torch_compat.onednn_linear(a, packed, bias, "none", [], "")
            _deliver(product, out, accumulate)
        elif packed is None or not _ran_natively(a, self.matrix, out, bias, accumulate, packed):
            matmul(a, self.matrix, out, bias, accumulate)

    def _multiply_blocks(self, a: Tensor, out: Tensor, bias: Tensor | None) -> None:
        """`multiply` on a [blocks, rows, k] and out [blocks, rows, n], whose blocks lie apart."""
        if a.is_cpu:
            for block, out_block in zip(a, out, strict=True):
                self.multiply(block, out_block, bias)
        else:
            batched_matmul(a, self.matrix, out, bias)

    def _pack(self, piece_rows: int) -> Tensor | None:
        if not takes_native_route(self.matrix, self._rows):
            return self._pack_for_onednn(piece_rows) if self._own_memory else None
        floats = native.lib.packed_size(self.matrix)
        if self._own_memory:
            packed = self.matrix.new_empty(floats, dtype=torch.float32)
        elif floats > _REUSED_PACKING_FLOATS:
            return None
        else:
            packed = self._borrow_buffer()
        return packed if native.lib.pack(self.matrix, packed) else None

    def _borrow_buffer(self) -> Tensor:
        try:
            buffer = _spare_buffers.pop()
        except IndexError:  # its pages count only once they are used
            buffer = self.matrix.new_empty(_REUSED_PACKING_FLOATS, dtype=torch.float32)
        weakref.finalize(self, _spare_buffers.append, buffer).atexit = False
        return buffer

    def _pack_for_onednn(self, piece_rows: int) -> Tensor | None:
        if self.matrix.dtype == torch.float64 or cpu_must_widen(self.matrix.dtype):
            return None
        try:
            return torch_compat.onednn_pack_weight(self.matrix.T.contiguous(), piece_rows)
        except (AttributeError, RuntimeError):  # a private op, and not in every build
            return None
