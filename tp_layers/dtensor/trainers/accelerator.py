"""An Accelerator for which the ranks of one model are one process.

They get the same batches, and count once in what is gathered. Which rank logs and writes files
stays as it is.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from tp_layers.dtensor.trainers import streams
from tp_layers.dtensor.trainers.replica_group import ReplicaGroup


class OneProcessEach:
    """Mixed into the class of a Trainer's Accelerator."""

    replicas: ReplicaGroup
    trained: nn.Module

    @property
    def num_processes(self) -> int:
        return self.replicas.size

    @property
    def process_index(self) -> int:
        return self.replicas.index

    def prepare_model(self, model: nn.Module, device_placement: Any = None, **_: Any) -> Any:
        """With mixed precision and the compiler, but without DistributedDataParallel."""
        stock: Any = super()
        places = False if model is self.trained else device_placement
        return stock.prepare_model(model, device_placement=places, evaluation_mode=True)

    def prepare_data_loader(self, loader: Any, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        seed = getattr(loader, "worker_init_fn", None)
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            loader.worker_init_fn = functools.partial(seed, rank=self.replicas.index)
        if stock.dispatch_batches or isinstance(loader.dataset, IterableDataset):
            streams.mark(loader, self.replicas)
        return stock.prepare_data_loader(loader, *args, **kwargs)

    def backward(self: Any, loss: Tensor, **kwargs: Any) -> None:
        stock: Any = super()
        stock.backward(loss, **kwargs)
        if self.sync_gradients:
            self.replicas.average_gradients(self.trained)

    def gather(self, tensors: Any) -> Any:
        from accelerate.utils import recursively_apply

        def gather(tensor: Tensor) -> Tensor:
            tensor = torch.atleast_1d(tensor.detach()).contiguous()
            if self.replicas.group is None:
                return tensor.clone()
            parts = [torch.empty_like(tensor) for _ in range(self.replicas.size)]
            dist.all_gather(parts, tensor, self.replicas.group)
            return torch.cat(parts)

        return recursively_apply(gather, tensors, error_on_other_type=True)

    def gather_for_metrics(self: Any, input_data: Any, use_gather_object: bool = False) -> Any:
        """Objects are gathered from all ranks, so only each model's first one sends any."""
        stock: Any = super()
        is_objects = use_gather_object or not _holds_only_tensors(input_data)
        if is_objects and dist.get_rank() not in self.replicas.leaders:
            input_data = []
        return stock.gather_for_metrics(input_data, use_gather_object=is_objects)

    def reduce(self, tensors: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        from accelerate.utils import recursively_apply

        def reduce(tensor: Tensor) -> Tensor:
            each = self.gather(tensor[None])
            total = each.amax(0) if reduction == "max" else each.sum(0)
            return total / len(each) if reduction == "mean" else total

        return recursively_apply(reduce, tensors, error_on_other_type=True)


def _holds_only_tensors(data: Any) -> bool:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
