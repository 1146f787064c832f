"""The three communicating ops.

ours         fused
torch        torch's collective and torch.mm
collective   torch's collective and our GEMM: the gap to `torch` is the GEMM's doing alone
serial       our transport, which sends each byte once, and our GEMM, one after the other
gemm         our GEMM alone: the limit
"""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers.kernels import coc_ops, ops
from tp_layers.kernels.comm.collectives import all_gather_single, reduce_scatter_single
from tp_layers.kernels.runtime.group import group_of
from tp_layers.recipes.bench.timing import Variant

SHAPES = ("16x64x64", "1024x384x1280", "2048x768x768", "4096x1280x384")


def cases(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, Variant]]]:
    (m, k, n), group = shape, group_of(None)
    splits = group.shares(m)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, device=device).to(dtype)

    whole, shard, weight = draw(m, k), draw(m // group.size, k), draw(n, k)  # as nn.Linear has it
    out, out_shard, partial = draw(m, n), draw(m // group.size, n), draw(m, n)

    def torch_mm(into: Tensor) -> None:
        torch.mm(whole, weight.T, out=into)

    def gemm(into: Tensor) -> None:
        coc_ops.pure_matmul(whole, weight, into, transposed=True)

    def variants(
        fused: Callable[..., object],
        input: Tensor,
        output: Tensor,
        unfused: Callable[..., object],
        theirs: Variant,
        own: Variant,
    ) -> dict[str, Variant]:
        return {
            "ours": lambda: fused(input, weight, output, transposed=True),
            "torch": lambda: unfused(theirs, torch_mm),
            "collective": lambda: unfused(theirs, gemm),
            "serial": lambda: unfused(own, gemm),
            "gemm": lambda: gemm(out),
        }

    def move_first(move: Variant, multiply: Callable[[Tensor], None]) -> None:
        move()
        multiply(out)

    def multiply_first(move: Variant, multiply: Callable[[Tensor], None]) -> None:
        multiply(partial)
        move()

    yield (
        "all_gather_matmul",
        variants(
            coc_ops.all_gather_matmul,
            shard,
            out,
            move_first,
            lambda: all_gather_single(whole, shard),
            lambda: ops.all_gather(shard, whole, splits, group.name),
        ),
    )
    yield (
        "matmul_reduce_scatter",
        variants(
            coc_ops.matmul_reduce_scatter,
            whole,
            out_shard,
            multiply_first,
            lambda: reduce_scatter_single(out_shard, partial),
            lambda: ops.reduce_scatter(partial, out_shard, splits, group.name),
        ),
    )
    yield (
        "matmul_all_reduce",
        variants(
            coc_ops.matmul_all_reduce,
            whole,
            out,
            multiply_first,
            lambda: dist.all_reduce(partial),
            lambda: ops.all_reduce(partial, out, group.name),
        ),
    )
