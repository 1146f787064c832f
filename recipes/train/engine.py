"""One model on Megatron's DDP, schedule and optimizer: a training step, and an evaluation."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from tp_layers.collectives import all_reduce
from tp_layers.kernels.runtime.group import group_of
from tp_layers.lstm import State
from tp_layers.models.lm.build import LanguageModel
from tp_layers.models.lm.language_model import Runtime
from tp_layers.recipes.data.batches import IGNORED, Batch
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.train.expert_load import ExpertLoad, relative_load

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Carry = dict[int, State]  # an LSTM's state after the previous batch, for each micro-batch


def runtime_of(recipe: Recipe) -> Runtime:
    backend = (recipe.coc_backend or None) if recipe.use_coc else "reference"
    chunks = recipe.coc_parallel_num or None
    compress = None if recipe.coc_compress == "off" else recipe.coc_compress
    return Runtime(
        DTYPES[recipe.dtype],
        recipe.sequence_parallel,
        recipe.recompute,
        backend,
        chunks,
        compress,
        recipe.balance_loss,
    )


def run_batch(module: Any, batch: Batch, micro_batch: int, carry: Carry, train: bool) -> Tensor:
    """Runs this rank's share of `batch`. Summed over all ranks, the result is [loss, labels]."""
    model = getattr(module, "module", module)
    device = next(model.parameters()).device
    if (largest := max(batch.tokens.max(), batch.labels.max())) >= model.shape.vocab_size:
        raise UserError(
            f"the corpus holds token {largest}, but the vocabulary has {model.shape.vocab_size}; "
            "pass the tokenizer that made it as --tokenizer"
        )
    copies = parallel_state.get_data_parallel_world_size()
    planes = [batch.tokens, batch.labels] + [batch.positions] * (batch.positions is not None)
    whole = torch.from_numpy(np.stack(planes, 1))  # type: ignore[arg-type]
    share = whole.chunk(copies)[
        parallel_state.get_data_parallel_rank()
    ]  # [sequences, 2 or 3, context]
    on_host = share.split(micro_batch or len(share))
    micro_batches = share.to(device).split(micro_batch or len(share))
    totals = torch.zeros(2, device=device)
    # Megatron averages over micro-batches and copies. This makes that the mean over all labels.
    fraction = np.count_nonzero(batch.labels != IGNORED) / batch.labels.size
    if not batch.continues:
        carry.clear()

    def forward(remaining: Iterator[tuple[int, Tensor]], module: Any) -> tuple[Tensor, Any]:
        index, window = next(remaining)
        tokens, labels = window[:, 0].contiguous(), window[:, 1].clamp(min=0)
        if model.shape.kind == "lstm":
            output, (h, c) = module(tokens, labels, carry.get(index))
            carry[index] = h.detach(), c.detach()
        elif batch.positions is not None:
            output = module(tokens, labels, packed=on_host[index][:, 2])
        else:
            output = module(tokens, labels)

        def mean_loss(losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            counts = window[:, 1] != IGNORED
            total = torch.where(counts, losses, 0).sum()
            if parallel_state.get_tensor_model_parallel_rank() == 0:
                totals.add_(torch.stack([total.detach(), counts.sum()]))
            return total / (losses.numel() * fraction), {}

        return output, mean_loss

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=enumerate(micro_batches),
        model=module,
        num_microbatches=len(micro_batches),
        seq_length=batch.tokens.shape[1],
        micro_batch_size=len(micro_batches[0]),
        forward_only=not train,
    )
    return totals


@torch.no_grad()
def evaluate(model: LanguageModel, batches: Iterable[Batch], micro_batch: int) -> tuple[float, int]:
    """The mean loss, and the number of labels."""
    was_training, carry = model.training, Carry()
    model.eval()
    totals = torch.stack([run_batch(model, batch, micro_batch, carry, False) for batch in batches])
    model.train(was_training)
    dist.all_reduce(totals)
    loss, labels = totals.cpu().double().sum(0).tolist()
    return loss / labels, int(labels)


class StepResult(NamedTuple):
    loss: float
    labels: int  # that count in it
    grad_norm: float | None  # None when fp16 overflowed and the step was skipped
    lr: float
    stop: bool  # some rank asked to
    expert_load: list[list[float]] | None = None  # [layers][experts], where 1 is even


class Engine:
    def __init__(self, model: LanguageModel, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.carry: Carry = {}
        self.updates = 0  # steps that were not skipped
        config = model.config
        has_copies = parallel_state.get_data_parallel_world_size() > 1
        self.splits_optimizer = has_copies and recipe.distributed_optimizer
        layout = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=has_copies,
            use_distributed_optimizer=self.splits_optimizer,
        )
        self.ddp = DistributedDataParallel(config, layout, model)
        if not has_copies:  # or it would scale every gradient by 1 and send it to itself
            self.ddp.finish_grad_sync = lambda *args, **kwargs: None
        options = _optimizer_config(recipe, self.splits_optimizer)
        self.optimizer = get_megatron_optimizer(options, [self.ddp])
        # With expert parallelism the experts have an optimizer of their own.
        self._parts = getattr(self.optimizer, "chained_optimizers", [self.optimizer])
        self.scaler = getattr(self._parts[0], "grad_scaler", None)
        self.adams = [part.optimizer for part in self._parts]
        for adam in self.adams:  # apex's is fused already
            for group in adam.param_groups if isinstance(adam, torch.optim.Adam) else ():
                # Not is_cuda, which torch_npu's transfer_to_npu makes true on Ascend.
                group["fused"] = all(p.device.type in ("cpu", "cuda") for p in group["params"])
        self._load = ExpertLoad(model) if recipe.model.experts else None
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        config.no_sync_func = self.ddp.no_sync if has_copies else None
        self._schedule = OptimizerParamScheduler(
            self.optimizer,
            init_lr=0.0,
            max_lr=recipe.lr,
            min_lr=min(recipe.min_lr, recipe.lr),
            lr_warmup_steps=recipe.warmup,
            lr_decay_steps=max(recipe.steps, recipe.warmup + 1),
            lr_decay_style=recipe.decay,
            start_wd=recipe.weight_decay,
            end_wd=recipe.weight_decay,
            wd_incr_steps=recipe.steps,
            wd_incr_style="constant",
        )

    def masters(self) -> dict[Tensor, tuple[Tensor, int]]:
        """For each parameter, the fp32 tensor that Adam updates here, and where that starts in it.

        The distributed optimizer gives a rank a run of a parameter's elements, or none of them.
        """
        if not self.splits_optimizer:
            return {p: (getattr(p, "main_param", p), 0) for p in self.model.parameters()}
        found = {}
        for split in self._parts:
            parameters = chain(*split.model_fp32_groups, *split.model_float16_groups)
            masters = chain(*split.shard_fp32_groups, *split.shard_fp32_from_float16_groups)
            for parameter, master in zip(parameters, masters, strict=True):
                found[parameter] = (
                    master,
                    split._get_model_param_range_map(parameter)["param"].start,
                )
        return found

    def adam_states(self) -> dict[Tensor, Any]:
        """For each of those fp32 tensors, the table that holds its moments."""
        return {
            master: adam.state
            for adam in self.adams
            for group in adam.param_groups
            for master in group["params"]
        }

    def step(self, number: int, batch: Batch | np.ndarray, stop: bool = False) -> StepResult:
        batch = batch if isinstance(batch, Batch) else Batch.of(batch)
        self._schedule.step(number - self._schedule.num_steps)
        self.ddp.zero_grad_buffer()
        self.optimizer.zero_grad()
        totals = run_batch(self.ddp, batch, self.recipe.micro_batch, self.carry, train=True)
        updated, grad_norm, _ = self.optimizer.step()
        self.updates += bool(updated)
        counts = totals[:0] if self._load is None else self._load.take()
        shared = torch.cat([totals, totals.new_tensor([stop]), counts.flatten()])
        if self.recipe.use_coc and shared.is_cpu and self.recipe.tp == dist.get_world_size():
            shared = all_reduce(
                shared, group_of(None, runtime_of(self.recipe).backend)
            )  # gloo takes 10× longer
        else:
            dist.all_reduce(shared)
        loss, stops = float(shared[0] / shared[1]), float(shared[2])
        lr = self.adams[0].param_groups[0]["lr"]
        load = None if self._load is None else relative_load(shared[3:].view_as(counts).cpu())
        norm = float(grad_norm) if updated else None
        return StepResult(loss, int(shared[1]), norm, lr, stops > 0, load)


def _optimizer_config(recipe: Recipe, is_split: bool) -> OptimizerConfig:
    return OptimizerConfig(
        lr=recipe.lr,
        min_lr=min(recipe.min_lr, recipe.lr),
        adam_beta1=recipe.beta1,
        adam_beta2=recipe.beta2,
        weight_decay=recipe.weight_decay,
        clip_grad=recipe.clip or math.inf,  # at 0 Megatron would not compute the norm
        bf16=recipe.dtype == "bf16",
        fp16=recipe.dtype == "fp16",
        params_dtype=DTYPES[recipe.dtype],
        initial_loss_scale=2.0**16,
        use_distributed_optimizer=is_split,
    )
