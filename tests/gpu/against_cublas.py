"""Our GEMM kernels against cuBLAS when the data is already there, with each of their tiles.

One process holds the memory of all eight ranks. The results are checked; the times are not.
"""

import functools
import time

import torch

from tp_layers.kernels.backends.triton.protocol import Word
from tp_layers.kernels.backends.triton.tiles import machine_of
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.rounds import plan_rounds

from triton_ranks import lone_workspace

RANKS = 8
# Tokens, the model's width, and a rank's columns in the attention and in the MLP, at TP 8.
SIZES = {"Llama-3 8B": (8192, 4096, (768, 3584)), "Llama-3 70B": (8192, 8192, (1280, 7168))}
REHEARSAL = {"tiny": (16, 32, (16,))}


def milliseconds(work, device):
    if device.type == "cuda":
        from triton.testing import do_bench

        return do_bench(work, warmup=10, rep=50, return_mode="median")
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def contests(machine, tokens, width, columns, device):
    """For each kernel: its name, its output's shape, ours(half), cuBLAS, and the two results."""
    from tp_layers.kernels.backends.triton.gather_matmul import gather_matmul
    from tp_layers.kernels.backends.triton.matmul_scatter import matmul_scatter

    def draw(*shape):
        return torch.randn(shape, device=device).bfloat16()

    call = Call("op", torch.bfloat16, (tokens // RANKS,) * RANKS, width)
    workspace = lone_workspace(machine, RANKS, 4 * tokens * width + 8192, device)
    half = workspace.begin(call, plan_rounds(call.splits, 1, tokens)[0])
    half.page[Word.ARRIVED : Word.ARRIVED + RANKS] = half.page[Word.STAMP].item()
    x, weight, dy = draw(tokens, width), draw(columns, width), draw(tokens, columns)
    half.gathered.copy_(x)
    y, wanted_y, wanted_dx = torch.empty_like(dy), torch.empty_like(dy), torch.empty_like(x)
    own = half.spans[half.rank]
    return half, [
        (
            "gather + GEMM",
            (half.rows, columns),
            lambda half: gather_matmul(half, weight.T, y, None),
            lambda: torch.mm(x, weight.T, out=wanted_y),
            (y, wanted_y),
        ),
        (
            "GEMM + scatter",
            (half.rows, width),
            lambda half: matmul_scatter(half, dy, weight),
            lambda: torch.mm(dy, weight, out=wanted_dx),
            (half.own_rows, own.in_whole(wanted_dx)),
        ),
    ]


def print_table(device):
    machine = machine_of(device)
    print("cuBLAS's time over ours, for each tile; * marks the tile that is chosen")
    for model, (tokens, width, locals_) in (SIZES if device.type == "cuda" else REHEARSAL).items():
        for columns in locals_:
            half, kernels = contests(machine, tokens, width, columns, device)
            for name, shape, ours, cublas, (got, wanted) in kernels:
                chosen, theirs = machine.cut(*shape, aligned=True)[0], milliseconds(cublas, device)
                cells = []
                for tiles in machine.architecture.tiles:
                    only = machine._replace(
                        architecture=machine.architecture._replace(tiles=(tiles,))
                    )
                    run = functools.partial(ours, half._replace(machine=only))
                    got.zero_(), wanted.zero_(), run(), cublas()
                    torch.testing.assert_close(got, wanted, rtol=2**-6, atol=0.5)
                    ratio = theirs / milliseconds(run, device)
                    cells.append(f"{tiles.m}×{tiles.n} {ratio:.2f}{' *'[tiles == chosen]}")
                rate = f"cuBLAS {2e-9 * tokens * width * columns / theirs:4.0f} TFLOP/s"
                print(f"{model:12}{columns:5} columns  {name:16}{rate}  {'  '.join(cells)}")
