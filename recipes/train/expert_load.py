"""How evenly the routers spread the tokens over the experts."""

import functools
from typing import Any

import torch
from megatron.core.transformer.moe.router import Router
from torch import Tensor


class ExpertLoad:
    """Counts this rank's tokens in training."""

    def __init__(self, model: Any) -> None:
        device = next(model.parameters()).device
        self._counts = torch.zeros(model.shape.layers, model.shape.experts, device=device)
        for router in model.modules():
            if isinstance(router, Router):
                router.register_forward_hook(functools.partial(self._add, router.layer_number - 1))

    def take(self) -> Tensor:
        """[layers, experts], since the last time."""
        counts = self._counts.clone()
        self._counts.zero_()
        return counts

    def _add(self, layer: int, router: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        if torch.is_grad_enabled():  # neither in evaluation, nor twice with recomputation
            self._counts[layer] += output[1].sum(0)


def relative_load(counts: Tensor) -> list[list[float]]:
    """Each expert's tokens over its layer's mean, so that 1 is even."""
    return (counts.double() / counts.mean(1, keepdim=True)).round(decimals=3).tolist()
