"""All that a run needs to go on bit for bit, into a checkpoint and back at any layout.

    weight/NAME                    fp32, under the names of models/lm/weights.py
    exp_avg/NAME, exp_avg_sq/NAME  Adam's moments
    carry/h, carry/c               an LSTM's state, [layers, batch, width]
    random/RANK/GENERATOR          restored only if the layout is unchanged

The learning rate and the position in the data follow from the step.
"""

import dataclasses
import math

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from tp_layers.dtensor.moves import padded
from tp_layers.kernels.runtime.group import group_of
from tp_layers.models.lm.weights import Shard, shards_of
from tp_layers.recipes.checkpoint.saving import Part, save_checkpoint
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.checkpoint.stored_tensor import StoredTensor
from tp_layers.recipes.checkpoint.unchanged import fixed_keys
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.parallel import on_every_rank
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.train.engine import Engine

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_state(engine: Engine, step: int, corpus: str, run: RunFolder) -> None:
    parts: dict[str, Part] = {}
    masters = engine.masters()
    states = engine.adam_states()
    for shard in shards_of(engine.model):
        name, parameter, sharding, group, _ = shard
        copy = _copy_of(shard)
        # The last stage's copy of a tied embedding is the first stage's.
        repeated = (sharding.dim is None and group.rank > 0) or getattr(parameter, "shared", False)
        if repeated or parameter not in masters or (copy > 0 and not engine.splits_optimizer):
            continue
        master, start = masters[parameter]
        moments = states[master].get(master, {})  # none until a step has succeeded
        held = {"weight": master, **{role: moments[role] for role in _MOMENTS if role in moments}}
        place = group.rank, sharding.dim or 0, sharding.blocks, parameter.shape, start
        parts |= {f"{role}/{name}": Part(data, *place) for role, data in held.items()}
    if engine.carry and group_of(None).rank == 0:
        copy = parallel_state.get_data_parallel_rank()
        for name, lanes in zip("hc", zip(*engine.carry.values(), strict=True), strict=True):
            parts[f"carry/{name}"] = Part(torch.cat(lanes, 1), copy, dim=1)
    device = next(engine.model.parameters()).device
    for name, state in _random_states(device).items():
        parts[f"random/{dist.get_rank()}/{name}"] = Part(state.clone())
    scaler = engine.scaler
    description = {
        "step": step,
        "updates": engine.updates,
        "model": dataclasses.asdict(engine.model.shape),
        "recipe": fixed_keys(engine.recipe),
        "corpus": corpus,
        "layout": _layout(engine, device),
        "loss_scaler": scaler and {key: float(v) for key, v in scaler.state_dict().items()},
    }
    save_checkpoint(run.checkpoint(step), parts, description, run.tokenizer)


def _copy_of(shard: Shard) -> int:
    """This rank's number among those that hold the same shard."""
    if shard.is_of_expert:
        return parallel_state.get_expert_data_parallel_rank()
    return parallel_state.get_data_parallel_rank()


def restore_state(engine: Engine, checkpoint: Checkpoint) -> int:
    """Returns the step that the checkpoint follows. Damage that one rank finds stops all."""
    on_every_rank(lambda: _read_state(engine, checkpoint))
    if engine.splits_optimizer:  # each copy has read only its own part of the weights
        with torch.no_grad():
            engine.ddp.start_param_sync(force_sync=True)
    return checkpoint.index["step"]


@torch.no_grad()
def _read_state(engine: Engine, checkpoint: Checkpoint) -> None:
    index = checkpoint.index
    masters = engine.masters()
    states = engine.adam_states()
    device = next(engine.model.parameters()).device
    engine.updates = index["updates"]
    for shard in shards_of(engine.model):
        if shard.parameter not in masters:
            continue
        master, start = masters[shard.parameter]
        elements, own = range(start, start + master.numel()), {}
        for role in ("weight", *_MOMENTS) if engine.updates else ("weight",):
            stored = checkpoint.stored(f"{role}/{shard.name}")
            found = _own_elements(stored, shard, elements)
            own[role] = found.view_as(master).to(device, master.dtype)
        master.copy_(own.pop("weight"))
        shard.parameter.view(-1)[start : elements.stop].copy_(master.view(-1))
        if own:
            count = torch.tensor(float(engine.updates), device=device)
            states[master][master] = {**own, "step": count}
    for adam in engine.adams:
        for settings in adam.param_groups:
            settings["step"] = engine.updates  # where apex's Adam counts

    scaler = engine.scaler
    if scaler and (saved := index["loss_scaler"]):
        counters = {key: int(value) for key, value in saved.items()}
        scaler.load_state_dict({**counters, "scale": torch.tensor([saved["scale"]])})
    if "carry/h" in checkpoint:
        h, c = (_own_lanes(engine, checkpoint.stored(f"carry/{name}")) for name in "hc")
        engine.carry = dict(enumerate(zip(h, c, strict=True)))
    if index["layout"] == _layout(engine, device):
        prefix = f"random/{dist.get_rank()}/"
        _set_random_states(
            device, {n: checkpoint.read(prefix + n) for n in checkpoint.names(prefix)}
        )


def _own_elements(stored: StoredTensor, shard: Shard, elements: range) -> Tensor:
    """Part of this rank's flattened shard, for which only the rows that hold it are read.

    The padding is zero, and need not be as long as it was.
    """
    shape, dim, blocks = shard.sharding
    size = shape[dim or 0] if shard.size is None else shard.size
    if not shard.fits(stored.shape):
        raise UserError(f"the saved {shard.name} has shape {list(stored.shape)}, not {list(shape)}")
    row = math.prod(shard.parameter.shape[1:])
    rows = range(elements.start // row, math.ceil(elements.stop / row))
    block = shape[dim or 0] // blocks
    own = range(block) if dim is None else range(block)[shard.group.own(block)]
    parts = []
    for number in range(blocks):
        box = [rows, *map(range, shape[1:])]
        box[dim or 0] = range(own.start + number * block, own.stop + number * block)
        if not dim:  # of this block's rows, those that are wanted
            first, end = (max(0, end - number * len(own)) for end in (rows.start, rows.stop))
            box[0] = box[0][first:end]
        wanted = box[dim or 0]
        box[dim or 0] = range(wanted.start, min(wanted.stop, size))
        parts.append(padded(stored.read(box), dim or 0, len(wanted)))
    return torch.cat(parts, dim or 0).view(-1)[elements.start % row :][: len(elements)]


def _layout(engine: Engine, device: torch.device) -> dict[str, int | str]:
    recipe = engine.recipe
    return {"tp": recipe.tp, "pp": recipe.pp, "ranks": dist.get_world_size(), "device": device.type}


def _own_lanes(engine: Engine, state: StoredTensor) -> tuple[Tensor, ...]:
    lanes = state.shape[1] // parallel_state.get_data_parallel_world_size()
    share = state.narrow(1, lanes * parallel_state.get_data_parallel_rank(), lanes)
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
