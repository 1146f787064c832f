"""What a training loop needs beyond `backward()` when a model is sharded."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tp_layers.collectives import all_reduce, gather_rows
from tp_layers.groups import Ranks
from tp_layers.kernels import torch_compat
from tp_layers.module import owners_of, without_fsdp
from tp_layers.ownership import roles


def _listed(parameters: nn.Module | Tensor | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, nn.Module):
        return list(parameters.parameters())
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _local(tensor: Tensor) -> Tensor:
    """Under FSDP2, the part that this rank and its tensor-parallel peers hold."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _wide_dtype(tensors: list[Tensor]) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


@torch.no_grad()
def sum_replicated_grads(parameters: nn.Module | Iterable[Tensor], *, group: Ranks = None) -> None:
    """Completes the gradients of replicated parameters that saw only a share of the sequence.

    Call it once, after the last `backward()` of a step. Parameters of tp-layers' modules are
    skipped, so a whole model can be passed, provided that all its other parameters are applied
    to sequence shards: norms and LoRA adapters between the linear layers are.
    """
    parameters = _listed(parameters)
    tp, found = roles(parameters, group)
    pairs = zip(parameters, found, strict=True)
    partial = [p for p, role in pairs if p.requires_grad and not role.is_complete]
    if not partial or tp.size == 1:
        return
    dtype = _wide_dtype(partial)
    grads = [
        _local(torch.zeros_like(p) if p.grad is None else p.grad).flatten().to(dtype)
        for p in partial
    ]
    used = grads[0].new_tensor([p.grad is not None for p in partial])
    *sums, users = all_reduce(torch.cat([*grads, used]), tp).split([*map(len, grads), len(used)])
    for parameter, total, count in zip(partial, sums, users, strict=True):
        if parameter.grad is None and count:  # only other ranks used it
            parameter.grad = torch.empty_like(parameter)
        if parameter.grad is not None:
            grad = _local(parameter.grad)
            grad.copy_(total.view(grad.shape))


@torch.no_grad()
def clip_grad_norm_(
    parameters: nn.Module | Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    *,
    group: Ranks = None,
) -> Tensor:
    """As torch's, by the norm of the unsharded model's gradient, which it returns.

    Parameters outside our modules count once, unless their `tensor_model_parallel` is true.
    """
    parameters = _listed(parameters)
    tp, found = roles(parameters, group)
    if not norm_type > 0:
        raise ValueError(f"norm_type must be positive or {math.inf}, got {norm_type}")
    if not parameters:
        return torch.tensor(0.0)
    dtype = _wide_dtype(parameters)
    # torch's ops take DTensors only among their like, so each layout has a list of its own.
    lists = defaultdict(list)
    for p, role in zip(parameters, found, strict=True):
        if p.grad is not None and p.numel():
            layout = getattr(p, "device_mesh", None), getattr(p, "placements", None)
            lists[role.is_shard, layout].append(p)
    norms = [torch.zeros((), dtype=dtype, device=parameters[0].device)]
    for (is_shard, _), alike in lists.items():
        each = [torch.linalg.vector_norm(p.grad, norm_type, dtype=dtype) for p in alike]
        norm = without_fsdp(torch.linalg.vector_norm(torch.stack(each), norm_type))
        norms += [norm] if is_shard or tp.rank == 0 else []
    own = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    total = torch.linalg.vector_norm(gather_rows(own[None], tp, tp.size), norm_type)
    for alike in lists.values():
        torch.nn.utils.clip_grads_with_norm_(alike, max_norm, total)
    return total


@functools.cache
def serve_torchs_clipping() -> None:
    """Makes torch's `clip_grad_norm_` ours if it is given a shard. It would clip each rank by the
    norm of its own shards, and the replicated parameters would drift apart."""

    def noting_its_type(stock: Any) -> Any:
        def total_norm(grads: Any, norm_type: float = 2.0, *others: Any, **options: Any) -> Tensor:
            _latest.norm_type = float(norm_type)
            return stock(grads, norm_type, *others, **options)

        return total_norm

    def by_the_whole_norm(stock: Any) -> Any:
        def scale(parameters: Any, max_norm: float, norm: Tensor, foreach: Any = None) -> None:
            parameters = _listed(parameters)
            if any(module.group.size > 1 for module, _ in owners_of(parameters).values()):
                norm.copy_(clip_grad_norm_(parameters, max_norm, _latest.norm_type))
            else:
                stock(parameters, max_norm, norm, foreach)

        return scale

    torch_compat.wrap_clipping(noting_its_type, by_the_whole_norm)


_latest = threading.local()  # torch tells its second half the parameters, but not the norm's type
