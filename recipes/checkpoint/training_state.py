"""All that a run needs to go on bit for bit, into a checkpoint and back at any layout.

    weight/NAME                    fp32, under the names of models/lm/weights.py
    exp_avg/NAME, exp_avg_sq/NAME  Adam's moments
    carry/h, carry/c               an LSTM's state, [layers, batch, width]
    random/RANK/GENERATOR          restored only if the layout is unchanged

The learning rate and the position in the data follow from the step.
"""

import dataclasses

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from tp_layers.kernels.comm.group import group_of
from tp_layers.models.lm.weights import shards_of
from tp_layers.recipes.checkpoint.saved_model import read_whole
from tp_layers.recipes.checkpoint.shards import Checkpoint, Part, save_checkpoint
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.train.engine import Engine

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_state(engine: Engine, step: int, corpus: str, run: RunFolder) -> None:
    group, parts = group_of(None), {}
    for name, parameter, sharding in shards_of(engine.model, group):
        # The last stage's copy of a tied embedding is the first stage's.
        repeated = (sharding.dim is None and group.rank > 0) or getattr(parameter, "shared", False)
        if repeated or parallel_state.get_data_parallel_rank() > 0:
            continue
        master = _master(parameter)
        moments = engine.adam.state.get(master, {})  # none until a step has succeeded
        for role, data in {
            "weight": master,
            **{m: moments[m] for m in _MOMENTS if m in moments},
        }.items():
            parts[f"{role}/{name}"] = Part(data, sharding.dim or 0, sharding.blocks)
    if engine.carry and group.rank == 0:
        for name, states in zip("hc", zip(*engine.carry.values(), strict=True), strict=True):
            parts[f"carry/{name}"] = Part(torch.cat(states, 1), dim=1)
    device = next(engine.model.parameters()).device
    for name, state in _random_states(device).items():
        parts[f"random/{dist.get_rank()}/{name}"] = Part(state.clone())
    scaler = getattr(engine.precision, "grad_scaler", None)
    description = {
        "step": step,
        "updates": engine.updates,
        "model": dataclasses.asdict(engine.model.shape),
        "corpus": corpus,
        "layout": _layout(engine, device),
        "loss_scaler": scaler and {key: float(v) for key, v in scaler.state_dict().items()},
    }
    save_checkpoint(run.checkpoint(step), parts, description, run.tokenizer)


@torch.no_grad()
def restore_state(engine: Engine, checkpoint: Checkpoint) -> int:
    """Returns the step that the checkpoint follows."""
    group, index = group_of(None), checkpoint.index
    device = next(engine.model.parameters()).device
    engine.updates = index["updates"]
    for shard in shards_of(engine.model, group):
        roles = ("weight", *_MOMENTS) if engine.updates else ("weight",)
        wholes = {r: read_whole(checkpoint, engine.model.shape, r, shard.name) for r in roles}
        own = {role: shard.cut(whole, group).to(device) for role, whole in wholes.items()}
        master = _master(shard.parameter)
        shard.parameter.copy_(master.copy_(own.pop("weight")))
        if own:
            count = torch.tensor(float(engine.updates), device=device)
            engine.adam.state[master] = {**own, "step": count}
    for group in engine.adam.param_groups:
        group["step"] = engine.updates  # where apex's Adam counts

    scaler = getattr(engine.precision, "grad_scaler", None)
    if scaler and (saved := index["loss_scaler"]):
        counters = {key: int(value) for key, value in saved.items()}
        scaler.load_state_dict({**counters, "scale": torch.tensor([saved["scale"]])})
    if "carry/h" in checkpoint:
        engine.carry = dict(
            enumerate(
                zip(*(_own_lanes(engine, checkpoint.read(f"carry/{n}")) for n in "hc"), strict=True)
            )
        )
    if index["layout"] == _layout(engine, device):
        prefix = f"random/{dist.get_rank()}/"
        _set_random_states(
            device, {n: checkpoint.read(prefix + n) for n in checkpoint.names(prefix)}
        )
    return index["step"]


def _master(parameter: Tensor) -> Tensor:
    return getattr(parameter, "main_param", parameter)


def _layout(engine: Engine, device: torch.device) -> dict[str, int | str]:
    recipe = engine.recipe
    return {"tp": recipe.tp, "pp": recipe.pp, "ranks": dist.get_world_size(), "device": device.type}


def _own_lanes(engine: Engine, state: Tensor) -> tuple[Tensor, ...]:
    copies = parallel_state.get_data_parallel_world_size()
    share = state.chunk(copies, 1)[parallel_state.get_data_parallel_rank()]
    share = share.to(next(engine.model.parameters()))
    return share.split(engine.recipe.micro_batch or share.shape[1], 1)


def _random_states(device: torch.device) -> dict[str, Tensor]:
    states = {"cpu": torch.get_rng_state(), **tensor_parallel.get_cuda_rng_tracker().get_states()}
    if device.type != "cpu":
        states["device"] = torch.get_device_module(device).get_rng_state()
    return states


def _set_random_states(device: torch.device, states: dict[str, Tensor]) -> None:
    torch.set_rng_state(states.pop("cpu"))
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(states.pop("device"))
    tensor_parallel.get_cuda_rng_tracker().set_states(states)
