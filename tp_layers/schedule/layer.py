"""What the schedule knows about a linear layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.autograd import Plan
from tp_layers.kernels.compute.gemm import Weight
from tp_layers.kernels.runtime.group import Group


class Linear(NamedTuple):
    """One call's operands, checked and cast. Its weight is `weights`, stacked."""

    weights: tuple[Tensor, ...]  # each [out, in]
    bias: Tensor | None
    plan: Plan
    is_column: bool

    @property
    def width(self) -> int:
        """Of the matrix that travels."""
        return self.weights[0].shape[1 if self.is_column else 0]


class Deferral(NamedTuple):
    """How backward runs. All ranks have the same."""

    regathers_early: bool
    most_bytes: int | None  # that deferred work may hold. None: in proportion to the activations
    pieces: int | None = None  # in which δX leaves, if that is not left to the backend


@dataclass(frozen=True, eq=False)
class Use:
    """One call of a layer, as its autograd nodes see it. It holds no activation."""

    plan: Plan
    is_column: bool
    deferral: Deferral
    shape: tuple[int, int]  # of the stacked weight
    chunks: int
    may_regather_early: bool

    @property
    def group(self) -> Group:
        assert self.plan.group is not None
        return self.plan.group

    @property
    def width(self) -> int:
        return self.shape[self.is_column]

    @property
    def regathers(self) -> bool:
        return self.is_column and self.plan.sequence_parallel and not self.plan.keep_gathered

    def work(self, rows: int) -> int:
        """Multiplications in one of its GEMMs."""
        return rows * self.shape[0] * self.shape[1]

    def traffic(self, rows: int) -> int:
        """The elements that its backward sends, in proportion. An all-reduce sends all twice."""
        if self.plan.sequence_parallel:
            return (1 + self.regathers) * rows * self.width
        return 2 * self.is_column * rows * self.width


def stacked(weights: Sequence[Tensor]) -> Tensor:
    return weights[0] if len(weights) == 1 else torch.cat(list(weights))


def product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), weight.matrix.shape[1])
    weight.multiply(x, out, bias)
    return out
