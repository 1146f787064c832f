"""How a parameter is cut into the ranks' shards."""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.collectives import gather_rows
from tp_layers.kernels.runtime.group import Group


class Sharding(NamedTuple):
    """`dim` of the whole is `blocks` equal blocks (an LSTM's gates), each split over the ranks."""

    whole_shape: tuple[int, ...]
    dim: int | None  # None: replicated
    blocks: int = 1

    def shard(self, whole: Tensor, group: Group) -> Tensor:
        if self.dim is None:
            return whole
        own = group.own(self.whole_shape[self.dim] // self.blocks)
        parts = whole.tensor_split(self.blocks, self.dim)
        return torch.cat(
            [p.narrow(self.dim, own.start, own.stop - own.start) for p in parts], self.dim
        )

    def gather(self, shard: Tensor, group: Group) -> Tensor:
        if self.dim is None:
            return shard.clone()
        units = shard.unflatten(self.dim, (self.blocks, shard.shape[self.dim] // self.blocks))
        total = self.whole_shape[self.dim] // self.blocks
        whole = gather_rows(units.movedim(self.dim + 1, 0), group, total)
        return whole.movedim(0, self.dim + 1).reshape(self.whole_shape).contiguous()
