"""Copying rows to the groups that want them, and summing the copies back."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional


class Picks:
    """The true entries of mask [rows, groups], group after group. A group is an expert or a rank.

    `counts` has each group's, so that the host never has to wait for the device to learn a size.
    """

    def __init__(self, mask: Tensor, counts: Sequence[int]) -> None:
        self.mask = mask
        self.counts = list(counts)
        self.flat = _positions(mask.T.flatten(), sum(counts))  # group × rows + row
        self.rows = self.flat % max(1, len(mask))

    @property
    def groups(self) -> Tensor:
        return self.flat // max(1, len(self.mask))

    def spread(self, x: Tensor) -> Tensor:
        """[rows, width] -> [picks, width]"""
        return x.index_select(0, self.rows)

    def collect(self, copies: Tensor) -> Tensor:
        """[picks, width] -> [rows, width], the adjoint of `spread`.

        Each row reads its own copies. `index_add_` would sum them in another order in every run.
        """
        if not len(copies):
            return copies.new_zeros(len(self.mask), copies.shape[1])
        order, starts = self._by_row
        return functional.embedding_bag(order, copies.detach(), starts, mode="sum")

    @cached_property
    def _by_row(self) -> tuple[Tensor, Tensor]:
        counts = self.mask.sum(1)
        return self.rows.argsort(stable=True), counts.cumsum(0) - counts


def _positions(mask: Tensor, count: int) -> Tensor:
    if mask.is_cpu:
        return mask.nonzero()[:, 0]
    if mask.device.type == "cuda":
        return torch.nonzero_static(mask, size=count)[:, 0]
    return mask.float().argsort(descending=True, stable=True)[:count]
