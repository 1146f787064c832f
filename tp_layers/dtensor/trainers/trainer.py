"""What a Trainer does differently for a parallelized model.

Its checkpoints hold whole tensors in the stock files, so they resume on any number of ranks, or
without tp-layers.
"""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from tp_layers.dtensor.entries import outermost_entry
from tp_layers.dtensor.optimizers import sharded_state
from tp_layers.dtensor.trainers.accelerator import OneProcessEach
from tp_layers.dtensor.trainers.replica_group import ReplicaGroup
from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed


def adapt(trainer: Any, create_accelerator: Callable[[Any], None]) -> None:
    """In the trainer's constructor. All ranks call this together."""
    found = outermost_entry(trainer.model)
    assert found is not None
    model, entries, name = found
    args = trainer.args
    if args.deepspeed or args.fsdp or args.parallelism_config is not None:
        raise ValueError(
            "`deepspeed=`, `fsdp=` and `parallelism_config=` would shard a model that is sharded "
            'already. Leave them out. For FSDP, call `parallelize(model, mesh["tp"])` and then '
            '`fully_shard(..., mesh=mesh["dp"])`'
        )
    _check_gathers(type(trainer))
    _show_all_ranks(args, entries.device_type)
    entries.adopt(model, name)  # such as the adapters of `peft_config=`, before the optimizer

    create_accelerator(trainer)
    _mix_in(trainer, _OfParallelizedModel)
    _mix_in(trainer.accelerator, OneProcessEach)
    trainer.accelerator.replicas = ReplicaGroup(entries.mesh)
    trainer.accelerator.trained = trainer.model
    trainer.accelerator.replicas.share_weights(trainer.model)


def _check_gathers(kind: type) -> None:
    """trl's trainers that sample their own data gather it past their Accelerator."""
    from accelerate.utils import gather, gather_object

    for base in kind.__mro__:
        names = vars(sys.modules[base.__module__]) if base.__module__.startswith("trl.") else {}
        if names.get("gather") is gather or names.get("gather_object") is gather_object:
            raise ValueError(
                f"{base.__name__} takes every rank for a replica with samples of its own, but "
                "`parallelize` has sharded the model over them. Give it a model that is not "
                "parallelized; SFT, DPO, KTO and reward training take one that is"
            )


def _show_all_ranks(args: Any, device_type: str) -> None:
    """On CPUs, accelerate takes each rank for a job of its own unless it is told `use_cpu=True`."""
    from accelerate import DistributedType

    if args.device.type != device_type:
        raise ValueError(
            f"the model is sharded on {device_type}, and the trainer runs on {args.device.type}; "
            "set `use_cpu=` to match, or build the mesh on that device"
        )
    if args.world_size == dist.get_world_size():
        return
    if device_type != "cpu":
        raise ValueError("the trainer does not see the other ranks; launch it with torchrun")
    state = args.distributed_state
    state.distributed_type = DistributedType.MULTI_CPU
    state.backend = "gloo"
    state.num_processes = dist.get_world_size()
    state.process_index = dist.get_rank()
    state.local_process_index = int(os.environ.get("LOCAL_RANK", dist.get_rank()))


def _mix_in(instance: Any, mixin: type) -> None:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(instance.__class__, mixin)


@functools.cache
def _subclass(original: type, mixin: type) -> type:
    return type(original.__name__, (mixin, original), {"__module__": original.__module__})


class _ByReplica:
    """TrainingArguments, for a sampler that deals out batches itself."""

    def __init__(self, args: Any, replicas: ReplicaGroup) -> None:
        self._args = args
        self.world_size = replicas.size
        self.process_index = replicas.index

    def __getattr__(self, name: str) -> Any:
        return getattr(self._args, name)


class _OfParallelizedModel:
    """Mixed into the class of a Trainer."""

    def get_total_train_batch_size(self: Any, args: Any) -> int:
        replicas = self.accelerator.replicas.size
        return self._train_batch_size * args.gradient_accumulation_steps * replicas

    def store_flos(self: Any) -> None:
        own = torch.tensor(float(self.current_flos), device=self.args.device)
        self.state.total_flos += self.accelerator.reduce(own).item()
        self.current_flos = 0

    def _get_train_sampler(self: Any, *args: Any, **kwargs: Any) -> Any:
        stock: Any = super()
        with shadowed(self, args=_ByReplica(self.args, self.accelerator.replicas)):
            return stock._get_train_sampler(*args, **kwargs)

    def _move_model_to_device(self: Any, model: Any, device: torch.device) -> None:
        """It is on its mesh's device already."""

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        """All ranks are here, see `save_model`."""
        stock: Any = super()
        if not hasattr(self.model, "save_pretrained"):
            state_dict = _gathered(state_dict or self.model.state_dict(), self.args.should_save)
        if self.args.should_save:
            stock._save(output_dir, state_dict)
        elif hasattr(self.model, "save_pretrained"):
            folder = output_dir or self.args.output_dir
            self.model.save_pretrained(folder, state_dict=state_dict, is_main_process=False)

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._save(output_dir)
        dist.barrier()  # the others may go on to read the files
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        stock: Any = super()
        stock._save_checkpoint(*args, **kwargs)
        dist.barrier()

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        stock: Any = super()
        state = _gathered(self.optimizer.state_dict(), self.args.should_save)
        with shadowed(self.optimizer, state_dict=lambda: state):
            stock._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        """Stock would put the whole state on each rank's device."""
        files = [Path(checkpoint or "", name) for name in ("optimizer.pt", "scheduler.pt")]
        if checkpoint is None or not all(file.is_file() for file in files):
            return
        saved = torch.load(files[0], "cpu", mmap=True, weights_only=True)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        for index, parameter in enumerate(parameters):
            if index in saved["state"] and isinstance(parameter, DTensor):
                saved["state"][index] = sharded_state(saved["state"][index], parameter)
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(torch.load(files[1], weights_only=True))


def _gathered(state: Any, keeps: bool) -> Any:
    """With whole tensors on the CPU, if this rank `keeps` them. All ranks call this together."""

    def whole(tensor: DTensor) -> Tensor | None:
        gathered = tensor.full_tensor().detach()
        return gathered.cpu() if keeps else None

    return torch_compat.tree_map_only(DTensor, whole, state)
