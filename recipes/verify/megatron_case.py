"""Patched Megatron against stock Megatron, over a few optimizer steps."""

import numpy as np
import torch

from tp_layers.kernels import stats
from tp_layers.models import patch_megatron, unpatch_megatron
from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.train.engine import DTYPES, Engine, runtime_of
from tp_layers.recipes.verify.layer_cases import TOLERANCES
from tp_layers.recipes.verify.setting import Setting, expect


def check_megatron(at: Setting) -> None:
    """Megatron's tensor-parallel group is all ranks. The sizes are inside every vendor's limits."""
    context = 32 * at.size
    shape = {"heads": 2 * at.size, "head_size": 128, "ffn_width": 256 * at.size}
    model = ModelConfig("llama", layers=1, width=256, positions=context, vocab_size=256, **shape)  # type: ignore[arg-type]
    dtype = next(name for name, dtype in DTYPES.items() if dtype == at.dtype)
    recipe = Recipe(model, context=context, batch=4, warmup=0, tp=at.size, dtype=dtype)  # type: ignore[arg-type]
    batches = np.random.RandomState(0).randint(256, size=(3, recipe.batch, context + 1))

    def train() -> torch.Tensor:
        engine = Engine(build_model(model, runtime_of(recipe), at.device, weights=0), recipe)
        return torch.tensor([engine.step(n, batch)[:2] for n, batch in enumerate(batches, 1)])

    stock, calls_before = train(), sum(stats().values())
    patch_megatron(backend=at.backend, compress=at.compress)
    try:
        fused = train()
    finally:
        unpatch_megatron()
    if sum(stats().values()) == calls_before:
        raise AssertionError("the fused path did not run")
    expect(
        "loss and gradient norm",
        fused,
        stock,
        max(TOLERANCES[at.dtype], 5e-3 if at.compress else 0),
    )
