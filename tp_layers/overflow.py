"""Making GradScaler skip a step on all of a layer's ranks or on none.

It looks for an overflow in this rank's shards only. A rank would skip a step alone, and from then
on scale its loss differently from the peers whose gradients are summed with its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tp_layers.collectives import gather_rows
from tp_layers.kernels import torch_compat
from tp_layers.kernels.runtime.group import Group


@functools.cache
def share_between_ranks(groups_of: Callable[[list[Tensor]], dict[Group, torch.device]]) -> None:
    """An optimizer that holds none of our shards is left alone."""

    def wrap(stock: Any) -> Any:
        @functools.wraps(stock)
        def unscale(scaler: Any, optimizer: Any, *arguments: Any, **options: Any) -> Any:
            found = stock(scaler, optimizer, *arguments, **options)  # {device: 0.0 or 1.0}
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            for group, device in groups_of(parameters).items():
                own = found.setdefault(device, torch.zeros((), dtype=torch.float32, device=device))
                own.copy_(gather_rows(own[None], group, group.size).max())
            return found

        return unscale

    torch_compat.wrap_unscale(wrap)
