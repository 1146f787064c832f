"""Megatron's `gradient_accumulation_fusion`: weight gradients go straight into `main_grad`."""

from typing import Any

import torch
from torch import Tensor


class MainGrad:
    """Receives one weight's gradient directly in its `main_grad`, so autograd allocates none."""

    def __init__(self, weight: Any, overwrite: bool) -> None:
        self._weight, self._overwrite = weight, overwrite
        # Kept from forward, as stock does: after offloading, the weight may have lost it.
        self._main_grad = getattr(weight, "main_grad", None)

    def open(self) -> tuple[Tensor, bool]:
        weight = self._weight
        if hasattr(weight, "__fsdp_param__"):  # Megatron's FSDP allocates it on demand
            weight.main_grad = weight.get_main_grad()
        main_grad = getattr(weight, "main_grad", self._main_grad)
        if main_grad is None:
            raise RuntimeError(
                "gradient_accumulation_fusion needs weight.main_grad: wrap the model in "
                "Megatron's DistributedDataParallel, or turn the option off"
            )
        return main_grad, not self._overwrite

    def close(self, weight: Tensor) -> Tensor | None:
        if not hasattr(self._weight, "grad_added_to_main_grad"):
            return None
        self._weight.grad_added_to_main_grad = True
        # DDP's hook runs only if autograd gets a gradient. It adds that gradient to main_grad
        # only for a tied weight, so for any other the values do not matter.
        shared = getattr(self._weight, "zero_out_wgrad", False)
        return torch.zeros_like(weight) if shared else torch.empty_like(weight)


def sink_of(layer: Any, weight: Any) -> MainGrad | None:
    """For a weight of one of Megatron's linear layers, or of Transformer Engine's."""
    own = vars(layer)  # `getattr` on a module is slow for a name that is missing
    if own.get("fuse_wgrad_accumulation"):
        return MainGrad(weight, overwrite=getattr(weight, "overwrite_main_grad", False))
    if own.get("gradient_accumulation_fusion"):
        return MainGrad(weight, overwrite=hasattr(weight, "__fsdp_param__"))
    return None
