"""Moves the rest of a step's tensor-parallel collectives from gloo to our transports.

They are those of the embedding, the cross-entropy, the replicated gradients and the gradient
norm. NCCL and HCCL keep theirs: they are as fast as anything that we could put in their place.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tp_layers import collectives
from tp_layers.kernels.runtime.group import Group, default_group
from tp_layers.kernels.validation import DTYPES
from tp_layers.models.megatron.patch.linears import Options
from tp_layers.models.megatron.patch.stock_code import is_stock
from tp_layers.models.overlay import Overlay

_ALL_REDUCING = (
    "tensor_parallel.mappings",
    "tensor_parallel.cross_entropy",
    "distributed.finalize_model_grads",
    "optimizer.clip_grads",
)


def replacements(options: Options) -> list[tuple[Any, str, Any]]:
    """The globals to replace in Megatron, each as (its module, its name, the new value)."""

    def group_for(tensor: Tensor, group: Any, extras: dict[str, Any]) -> Group | None:
        """Our group, for a plain blocking call among the tensor-parallel ranks. Else None."""
        ranks = dist.get_process_group_ranks
        if extras or group is None or not tensor.is_cpu or tensor.dtype not in DTYPES:
            return None
        own = default_group()
        if own is None or (group is not own and ranks(group) != ranks(own)):
            return None
        return options.on(own)

    def all_reduce(
        tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, **extras: Any
    ) -> Any:
        tp = group_for(tensor, group, extras)
        if tp is None or op not in (dist.ReduceOp.SUM, dist.ReduceOp.MAX):
            return dist.all_reduce(tensor, op, group, **extras)
        data = tensor.detach()
        if op == dist.ReduceOp.SUM:
            data.copy_(collectives.all_reduce(data, tp))
        else:
            data.copy_(collectives.gather_rows(data[None], tp, tp.size).amax(0))
        return None

    def moving(stock: Callable[..., Any], move: Callable[[Tensor, Group, int], Tensor]) -> Any:
        def collective(output: Tensor, input: Tensor, group: Any = None, **extras: Any) -> Any:
            if (tp := group_for(input, group, extras)) is None:
                return stock(output, input, group=group, **extras)
            output.detach().copy_(move(input.detach(), tp, max(len(output), len(input))))
            return None

        return collective

    modules = [importlib.import_module(f"megatron.core.{name}") for name in _ALL_REDUCING]
    routed = Overlay(torch, distributed=Overlay(dist, all_reduce=all_reduce))
    moves = {
        "dist_all_gather_func": collectives.gather_rows,
        "dist_reduce_scatter_func": collectives.reduce_scatter_rows,
    }
    replaced = [(module, "torch", routed) for module in modules]
    mappings = modules[0]
    for name, move in moves.items():
        stock = getattr(mappings, name)
        if is_stock(stock, name):
            replaced.append((mappings, name, moving(stock, move)))
    return replaced
