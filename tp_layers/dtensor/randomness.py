"""Dropout on shards needs another mask on each rank, and on replicas the same mask on all.

So wherever activations turn from one into the other, the default generators are seeded anew. The
seed itself says which kind it is and what comes next. With no state outside the generators,
activation checkpointing and saved RNG states replay the masks as they would in any model.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

_BITS = 48  # of a seed. The bits above them hold one of these two marks.
_SHARED, _OWN = 0x5A3C, 0x5A3D
_RANK_STEP = 0x9E3779B97F4B  # odd, so ranks differ in the low 32 bits, which are all a CPU uses


def has_dropout(model: nn.Module) -> bool:
    return any(map(rates_of, model.modules()))


def rates_of(owner: object) -> list[str]:
    """A dropout module's rate, or attributes like `attention_dropout` and `jitter_noise`."""
    is_dropout = "drop" in type(owner).__name__.lower()
    return [
        name
        for name, value in vars(owner).items()
        if (is_dropout or "drop" in name or "jitter" in name) and isinstance(value, float) and value
    ]


@torch.compiler.disable
def use_seed(own: bool, rank: int, device: torch.device) -> None:
    """From here on, this rank draws its `own` numbers, or those that all ranks draw."""
    if (torch.initial_seed() >> _BITS == _OWN) != own:
        _next_seed(own, rank, device)


@torch.compiler.disable
def start_call(rank: int, device: torch.device) -> str:
    """A new shared seed, so that what one rank alone has drawn since does not count. Returns it."""
    _next_seed(False, rank, device)
    return str(torch.initial_seed())


def _next_seed(own: bool, rank: int, device: torch.device) -> None:
    mark, count = divmod(torch.initial_seed(), 1 << _BITS)
    if mark == _OWN:
        count -= (rank + 1) * _RANK_STEP
    elif mark != _SHARED:
        count = int(torch.randint(1 << _BITS, (), device="cpu"))
    count = count * 0x5DEECE66D + 11  # drand48's step, which has the full period
    count += (rank + 1) * _RANK_STEP if own else 0
    seed = (_OWN if own else _SHARED) << _BITS | count % (1 << _BITS)
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(seed)


def share_generators(mesh: DeviceMesh) -> None:
    """Gives all ranks the first one's generators, so that they drop and sample alike."""
    owners = (
        [torch] if mesh.device_type == "cpu" else [torch, torch.get_device_module(mesh.device_type)]
    )
    for owner in owners:
        state = owner.get_rng_state().to(mesh.device_type)
        dist.broadcast(state, group=mesh.get_group(), group_src=0)
        owner.set_rng_state(state.cpu())
