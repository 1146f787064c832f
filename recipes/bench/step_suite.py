"""A whole training step, optimizer included, with sequence parallelism.

ours         patched Megatron
torch        stock Megatron, with its accumulation fusion (not for an LSTM, which it lacks)
collective   ours on the reference backend: our GEMM, and no overlap
gemm         ours with the communication removed: the limit

Without apex, stock's accumulation fusion is the one GEMM that apex would launch on a GPU. On other
devices, which apex does not serve, it does no more than stock does with the fusion off.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tp_layers.models import patch_megatron, unpatch_megatron
from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.bench.switches import with_limits
from tp_layers.recipes.bench.timing import Variant
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe, data_parallel_size
from tp_layers.recipes.train.engine import DTYPES, Engine, runtime_of

SHAPES = ("256x4x512",)


def dtype_name(dtype: torch.dtype) -> Any:
    names = {value: name for name, value in DTYPES.items()}
    if dtype not in names:
        raise UserError(f"a training step takes {', '.join(DTYPES)}")
    return names[dtype]


def cases(
    kind: Any, layers: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, Variant]]]:
    (context, batch, width), size = shape, dist.get_world_size()
    heads, ffn = max(4, size, width // 64), 11 * width // 4 if kind == "llama" else 4 * width
    model = ModelConfig(
        kind, layers, width, heads, ffn_width=ffn, positions=context, vocab_size=256
    )
    # No learning, so that the limit's wrong gradients leave the model as it is.
    recipe = Recipe(model, context=context, batch=batch, lr=0.0, tp=size, dtype=dtype_name(dtype))
    data_parallel_size(recipe, size)
    engine = Engine(build_model(model, runtime_of(recipe), device, weights=0), recipe)
    tokens = np.random.RandomState(0).randint(model.vocab_size, size=(batch, context + 1))
    patched = False

    def step(fused: bool) -> None:
        nonlocal patched
        if fused != patched:
            (patch_megatron if (patched := fused) else unpatch_megatron)()
        engine.step(1, tokens)

    stock = {} if kind == "lstm" else {"torch": lambda: step(False)}
    yield f"{kind} step", {**with_limits(lambda: step(True)), **stock}
    unpatch_megatron()
