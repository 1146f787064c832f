"""Refusing a model that cannot fit, before any of it is built.

The estimates count only what is certainly held at once, so a job that passes may still run out.
"""

import contextlib
import os
from pathlib import Path

import psutil
import torch

from tp_layers.models.lm.config import ModelConfig, ranks_per_expert
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.launch import choose_device_type, local_ranks
from tp_layers.recipes.recipe import Recipe

_PROCESS_BYTES = 100 << 20  # an interpreter with torch and Megatron, without the shared libraries
_LAYER_BYTES = {"gpt": 40 << 10, "llama": 40 << 10, "lstm": 2 << 10}  # of Python objects
_CGROUPS = Path("/sys/fs/cgroup")


def check_training_fits(recipe: Recipe, dp: int) -> None:
    model, size = recipe.model, 4 if recipe.dtype == "fp32" else 2
    in_experts = _count_in_mlps(model) if model.experts else 0
    weights = (count_weights(model) - in_experts) // (recipe.tp * recipe.pp)
    weights += in_experts // (ranks_per_expert(recipe.tp, recipe.ep) * recipe.ep * recipe.pp)
    adam = 8 if size == 4 else 12  # two moments, and an fp32 copy of a 16-bit weight
    copies = dp if recipe.distributed_optimizer else 1
    tokens = (recipe.micro_batch or recipe.batch // dp) * recipe.context
    # For backward, a token keeps at least its input to each matmul, or an LSTM's gates.
    kept = 4 * model.width if model.kind == "lstm" else 3 * model.width + model.ffn
    kept = model.width if recipe.recompute == "full" else kept
    activations = tokens * (model.layers * kept * size + model.vocab_size * 4)
    needs = {
        "weights, gradients and Adam's state": weights * (size + 4) + weights * adam // copies,
        "activations": activations // (recipe.tp * recipe.pp),
    }
    advice = "use a smaller model, --micro-batch or --context, or more devices"
    _check(needs, model, recipe.tp * recipe.pp * dp, recipe.pp, recipe.device, advice)


def check_inference_fits(model: ModelConfig, tp: int, device: str, tokens: int = 1) -> None:
    """`tokens` are those of one batch."""
    size = 4 if choose_device_type(device) == "cpu" else 2
    needs = {
        "weights": count_weights(model) * size // tp,
        "logits": tokens * model.vocab_size * size // tp,
    }
    _check(needs, model, tp, 1, device, "use a smaller model or batch, or more devices")


def count_weights(model: ModelConfig) -> int:
    """Of the matrices. Biases and norms add little."""
    if model.kind == "lstm":
        return model.width * (8 * model.width * model.layers + 2 * model.vocab_size)
    attention = 2 * (model.heads + model.query_groups) * model.channels
    positions = model.positions if model.kind == "gpt" else 0
    ends = model.vocab_size * (1 if model.tied else 2) + positions
    return model.width * (model.layers * attention + ends) + _count_in_mlps(model)


def _count_in_mlps(model: ModelConfig) -> int:
    matrices = (2 if model.kind == "gpt" else 3) * max(1, model.experts)
    return model.layers * matrices * model.width * model.ffn


def host_memory() -> int:
    """RAM and swap, within the limits of this process's container or batch job."""
    ram = psutil.virtual_memory().total
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            ram = min(ram, int(file.read_text()))
    return ram + psutil.swap_memory().total


def _limit_files() -> list[Path]:
    """Of this process's control group and of those above it, in version 2 and version 1."""
    files = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for level in (group, *group.parents):
                files.append(_CGROUPS / level / "memory.max")
                files.append(_CGROUPS / "memory" / level / "memory.limit_in_bytes")
    return files


def _check(
    needs: dict[str, int], model: ModelConfig, ranks: int, pp: int, device: str, advice: str
) -> None:
    """`needs` are the bytes on each rank's device."""
    device_type, local = choose_device_type(device), local_ranks(ranks)
    modules = model.layers * (1 + model.experts // (8 * ranks))  # an expert has a few of a layer's
    on_host = {"Python": _PROCESS_BYTES + _LAYER_BYTES[model.kind] * modules // pp}
    if device_type == "cpu":
        on_host = needs | on_host
    else:
        index = int(os.environ.get("LOCAL_RANK", "0")) % torch.accelerator.device_count()
        total = torch.get_device_module(device_type).get_device_properties(index).total_memory
        _refuse_above(total, needs, f"each {device_type} device", advice)
    together = {name: local * size for name, size in on_host.items()}
    _refuse_above(host_memory(), together, "this host", advice)


def _refuse_above(total: int, needs: dict[str, int], where: str, advice: str) -> None:
    if (needed := sum(needs.values())) > total:
        parts = ", ".join(f"{size / 2**30:,.1f} for {name}" for name, size in needs.items())
        raise UserError(
            f"this job needs at least {needed / 2**30:,.1f} GiB of memory on {where}, which has "
            f"{total / 2**30:,.1f} ({parts}); {advice}"
        )
