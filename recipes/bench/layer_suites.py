"""Forward and backward through an MLP, and through an LSTM.

ours         fused
torch        the MLP on torch's collectives and matmuls; nn.LSTM on one rank, with its host's cores
dtensor      the MLP on PyTorch's tensor parallelism
torch-fp32   nn.LSTM in fp32, which some CPUs run faster than a 16-bit dtype
collective   ours on the reference backend: our GEMM, and no overlap
gemm         ours with the communication removed: the limit
"""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tp_layers import ColumnParallelLinear, RowParallelLinear, SequenceParallelLSTM
from tp_layers.kernels.comm.collectives import all_gather_single, reduce_scatter_single
from tp_layers.recipes.bench.switches import with_limits
from tp_layers.recipes.bench.timing import Variant

MLP_SHAPES = ("1024x384x1536", "2048x512x1024")
# Any two of the three lengths, batches and widths meet once.
LSTM_SHAPES = (
    *("35x8x256", "35x16x512", "35x64x1024"),
    *("128x8x512", "128x16x1024", "128x64x256"),
    *("256x8x1024", "256x16x256", "256x64x512"),
)


def _forward_and_backward(model: Any, x: Tensor, parameters: list[Tensor]) -> Variant:
    x = x.detach().requires_grad_()

    def run() -> None:
        y = model(x)
        y = y[0] if isinstance(y, tuple) else y
        torch.autograd.grad(y, [x, *parameters], torch.ones_like(y))

    return run


def _gather(shard: Tensor) -> Tensor:
    whole = shard.new_empty(len(shard) * dist.get_world_size(), shard.shape[1])
    all_gather_single(whole, shard.contiguous())
    return whole


def _scatter(whole: Tensor) -> Tensor:
    shard = whole.new_empty(len(whole) // dist.get_world_size(), whole.shape[1])
    reduce_scatter_single(shard, whole.contiguous())
    return shard


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Any, adjoint: Any) -> Tensor:
        ctx.adjoint = adjoint
        return move(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None


def mlp_cases(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, Variant]]]:
    (tokens, width, ffn), size = shape, dist.get_world_size()
    up, down = (nn.Linear(*sizes, False, device, dtype) for sizes in ((width, ffn), (ffn, width)))
    column, row = ColumnParallelLinear.from_linear(up), RowParallelLinear.from_linear(down)
    x = torch.randn(tokens // size, width, device=device).to(dtype)

    def unfused(shard: Tensor) -> Tensor:
        hidden = nn.functional.gelu(_Collective.apply(shard, _gather, _scatter) @ column.weight.T)
        return _Collective.apply(hidden @ row.weight.T, _scatter, _gather)

    plan = {
        "0": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(output_layouts=Shard(0)),
    }
    mesh = init_device_mesh(device.type, (size,))
    dtensor = parallelize_module(nn.Sequential(up, nn.GELU(), down), mesh, plan)
    weights: list[Tensor] = [column.weight, row.weight]
    yield (
        "mlp",
        {
            **with_limits(_forward_and_backward(nn.Sequential(column, nn.GELU(), row), x, weights)),
            "torch": _forward_and_backward(unfused, x, weights),
            "dtensor": _forward_and_backward(dtensor, x, list(dtensor.parameters())),
        },
    )


def lstm_cases(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, Variant]]]:
    steps, batch, width = shape
    whole = nn.LSTM(width, width, device=device, dtype=dtype)
    ours = SequenceParallelLSTM.from_lstm(whole)
    x = torch.randn(steps, batch, width, device=device).to(dtype)

    def alone(lstm: nn.LSTM, x: Tensor) -> Variant:
        run, threads = (
            _forward_and_backward(lstm, x, list(lstm.parameters())),
            torch.get_num_threads(),
        )
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or dist.get_world_size())

        def on_all_cores() -> None:
            if dist.get_rank() == 0:
                torch.set_num_threads(min(threads * neighbours, os.cpu_count() or 1))
                run()
                torch.set_num_threads(threads)

        return on_all_cores

    shard = x[ours.group.own(steps)]
    fused = _forward_and_backward(lambda x: ours(x, seq_len=steps), shard, list(ours.parameters()))
    variants = {**with_limits(fused), "torch": alone(whole, x)}
    if dtype.itemsize == 2:
        variants["torch-fp32"] = alone(copy.deepcopy(whole).float(), x.float())
    yield "lstm", variants
