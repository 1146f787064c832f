"""A whole training step of a Mixtral, optimizer included, with TP and EP over all ranks.

ours                  patched Megatron
allgather, alltoall   stock Megatron, with that dispatcher. The faster one counts as `torch`
stock-moe             ours, but with the experts left to the all-to-all dispatcher, on our GEMM

A token's experts together are three times as wide as the model. Fixed noise decides the routing,
since an untrained router sends nearly all tokens the same way. Skewed routing follows Zipf's law,
with the popular experts on the first rank.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.token_dispatcher import (
    MoEAllGatherTokenDispatcher,
    MoEAlltoAllTokenDispatcher,
)

from tp_layers.models import patch_megatron, unpatch_megatron
from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.bench.step_suite import dtype_name
from tp_layers.recipes.bench.switches import with_setting
from tp_layers.recipes.bench.timing import Variant
from tp_layers.recipes.recipe import Recipe, data_parallel_size
from tp_layers.recipes.train.engine import Engine, runtime_of

SHAPES = ("256x4x256",)
_MIXTURES = (2, 8), (8, 64)  # a token's experts, and all
_DISPATCHERS = {"allgather": MoEAllGatherTokenDispatcher, "alltoall": MoEAlltoAllTokenDispatcher}


def cases(
    layers: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, dict[str, Variant]]]:
    context, batch, width = shape
    size = dist.get_world_size()
    for top_k, experts in _MIXTURES:
        model = ModelConfig(
            "llama",
            layers,
            width,
            heads=max(4, size, width // 64),
            ffn_width=3 * width // top_k,
            positions=context,
            vocab_size=256,
            experts=experts,
            experts_per_token=top_k,
        )
        recipe = Recipe(
            model, context=context, batch=batch, lr=0.0, tp=size, ep=size, dtype=dtype_name(dtype)
        )
        data_parallel_size(recipe, size)
        step = _Step(recipe, device)
        for name, skew in (("even", 0.0), ("skewed", 1.0)):
            step.set_routing(skew)
            variants: dict[str, Variant] = {
                "ours": step.patched,
                "stock-moe": with_setting("TP_LAYERS_EXPERTS", "0", step.patched),
            }
            variants |= {each: step.stock(each) for each in _DISPATCHERS}
            yield f"top-{top_k} of {experts}, {name}", variants
    unpatch_megatron()


class _Step:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        model: Any = build_model(recipe.model, runtime_of(recipe), device, weights=0)
        self._engine = Engine(model, recipe)
        self._tokens = np.random.RandomState(0).randint(
            256, size=(recipe.batch, recipe.context + 1)
        )
        self._layers = [layer.mlp for layer in model.decoder.layers]
        self._dispatchers = {
            name: [_dispatcher(kind, layer) for layer in self._layers]
            for name, kind in _DISPATCHERS.items()
        }
        self._is_patched: bool | None = None

    def set_routing(self, skew: float) -> None:
        recipe = self._engine.recipe
        generator = torch.Generator().manual_seed(dist.get_rank())
        shape = recipe.context // recipe.tp, recipe.batch, recipe.model.experts
        popularity = -skew * torch.arange(1, shape[2] + 1).log()
        for layer in self._layers:
            # With Gumbel's noise, the largest logits are a draw without replacement.
            noise = -torch.empty(shape).exponential_(generator=generator).log()
            router = layer.router
            offset = (popularity + noise).to(router.weight)
            router.gating = lambda x, r=router, o=offset: type(r).gating(r, x) + o

    def patched(self) -> None:
        self._run(True, "alltoall")

    def stock(self, dispatcher: str) -> Variant:
        return lambda: self._run(False, dispatcher)

    def _run(self, patched: bool, dispatcher: str) -> None:
        if patched != self._is_patched:
            (patch_megatron if patched else unpatch_megatron)()
            self._is_patched = patched
        for layer, each in zip(self._layers, self._dispatchers[dispatcher], strict=True):
            layer.token_dispatcher = each
        self._engine.step(1, self._tokens)


def _dispatcher(kind: Any, layer: Any) -> Any:
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return kind(layer.num_local_experts, layer.local_expert_indices, layer.config, groups)
