"""Data parallelism beside a parallelized model: the ranks that hold the same shards."""

from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_layers.kernels import torch_compat

_BUCKET = 1 << 23  # elements


class ReplicaGroup:
    """All ranks of the job build this together. FSDP's parameters are left to FSDP."""

    def __init__(self, mesh: DeviceMesh) -> None:
        own = dist.get_process_group_ranks(mesh.get_group())
        everyones: list[list[int]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(everyones, own)
        replicas = sorted(set(map(tuple, everyones)))
        self.size = len(replicas)
        self.index = replicas.index(tuple(own))
        self.leaders = [ranks[0] for ranks in replicas]
        self.group = None
        if self.size > 1:
            peers = [list(ranks) for ranks in zip(*replicas, strict=True)]
            self.group = dist.new_subgroups_by_enumeration(peers)[0]

    @torch.no_grad()
    def share_weights(self, model: nn.Module) -> None:
        """From the first replica, as DistributedDataParallel does."""
        if self.group is not None:
            for tensor in [*map(_local, _not_fsdps(model)), *model.buffers()]:
                shared = tensor.contiguous()
                dist.broadcast(shared.view(-1).view(torch.uint8), group=self.group, group_src=0)
                tensor.copy_(shared)

    @torch.no_grad()
    def average_gradients(self, model: nn.Module) -> None:
        parameters = [p for p in _not_fsdps(model) if p.requires_grad]
        if self.group is None or not parameters:
            return
        users = torch.tensor([p.grad is not None for p in parameters], device=parameters[0].device)
        users = users.int()
        dist.all_reduce(users, group=self.group)
        grads = []
        for parameter, count in zip(parameters, users.tolist(), strict=True):
            if count and parameter.grad is None:  # only other replicas used it
                parameter.grad = torch.zeros_like(parameter)
            if parameter.grad is not None:
                grads.append(_local(parameter.grad))
        for bucket in _buckets(grads):
            flat = torch.cat([grad.flatten() for grad in bucket]).div_(self.size)
            dist.all_reduce(flat, group=self.group)
            for grad, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                grad.copy_(part.view(grad.shape))


def _not_fsdps(model: nn.Module) -> list[nn.Parameter]:
    from torch.distributed.fsdp import FSDPModule

    modules = list(model.modules())
    fsdps = {id(p) for m in modules if isinstance(m, FSDPModule) for p in m.parameters()}
    return [parameter for parameter in model.parameters() if id(parameter) not in fsdps]


def _local(tensor: Tensor) -> Tensor:
    return torch_compat.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def _buckets(grads: list[Tensor]) -> Iterator[list[Tensor]]:
    open_buckets = defaultdict(list)
    for grad in grads:
        open_buckets[grad.dtype].append(grad)
        if sum(each.numel() for each in open_buckets[grad.dtype]) >= _BUCKET:
            yield open_buckets.pop(grad.dtype)
    yield from open_buckets.values()
