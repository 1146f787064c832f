"""Whether all ranks have the same hooks, and so find the same stretches.

A hook on one rank alone is how people log activations. That rank would run its layers one by one,
and its transfers would not pair with its peers'. So a call that may be pipelined starts with a
vote, which on an accelerator makes the host wait for the device once.
"""

import zlib

import torch
from torch import nn

from tp_layers.kernels import ops, torch_compat
from tp_layers.kernels.runtime.group import Group

DIFFERENT = "the ranks have different hooks"


def ranks_agree(model: nn.Module, group: Group, device: torch.device) -> bool:
    """All ranks call this together."""
    facts = [
        torch_compat.active_dispatch_modes() > 0,
        torch_compat.has_saved_tensors_hooks(),
        *map(len, torch_compat.global_call_hooks()),
    ]
    for module in model.modules():
        facts.append("forward" in vars(module))
        if module is not model:  # its own hooks lie outside every stretch
            facts += map(len, torch_compat.call_hooks(module))
    with torch_compat.without_dispatch_modes():  # a checkpoint's recomputation takes no vote
        own = torch.full((1, 1), zlib.crc32(repr(facts).encode()), device=device)
        votes = own.new_empty(group.size, 1)
        ops.all_gather(own, votes, [1] * group.size, group.name)
        return len(set(votes.flatten().tolist())) == 1
