"""Differentiable moves between whole and sharded tensors, on the kernels' transports."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tp_layers.autograd import as_rows, first_order_only
from tp_layers.groups import Ranks, group_of
from tp_layers.kernels import ops, torch_compat
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import choice
from tp_layers.schedule.replicated import summed_later


def split_sequence(input: Tensor, *, group: Ranks = None, sequence_dim: int = 0) -> Tensor:
    """This rank's share of the sequence of a tensor that is whole on every rank.

    The gradient is gathered, so it is complete on every rank.
    """
    shard = split_tokens(moved(input, sequence_dim), group_of(group))
    return moved_back(shard, sequence_dim)


def gather_sequence(
    input: Tensor,
    *,
    group: Ranks = None,
    seq_len: int | None = None,
    sum_grad: bool = False,
    sequence_dim: int = 0,
) -> Tensor:
    """The whole sequence on every rank. `seq_len` is its length, needed when shards are unequal.

    If every rank goes on to compute the same thing, the gradient counts once. If each computes
    a part of it, pass `sum_grad=True`.
    """
    tp, input = group_of(group), moved(input, sequence_dim)
    backward = reduce_scatter_rows if sum_grad else own_rows
    whole = _Move.apply(input, gather_rows, backward, tp, whole_length(input, tp, seq_len))
    return moved_back(whole, sequence_dim)


def moved(x: Tensor, sequence_dim: int) -> Tensor:
    """With the sequence first, where the kernels take it."""
    return x.movedim(sequence_dim, 0) if sequence_dim else x


def moved_back(x: Tensor, sequence_dim: int) -> Tensor:
    return x.movedim(0, sequence_dim).contiguous() if sequence_dim else x


def split_tokens(whole: Tensor, group: Group) -> Tensor:
    return _Move.apply(whole, own_rows, gather_rows, group, whole.shape[0])


def gather_tokens(shard: Tensor, group: Group, total: int) -> Tensor:
    return _Move.apply(shard, gather_rows, own_rows, group, total)


def summed(terms: Tensor, group: Group, scatter: bool) -> Tensor:
    """The sum over the ranks, or with `scatter` this rank's share of its first dimension."""
    if scatter:
        return _Move.apply(terms, reduce_scatter_rows, gather_rows, group, terms.shape[0])
    return _Move.apply(terms, all_reduce, _same, group, 0)


def split_features(input: Tensor, group: Group) -> Tensor:
    return _Move.apply(input, own_columns, gather_columns, group, input.shape[-1])


def gather_features(input: Tensor, group: Group, total: int) -> Tensor:
    return _Move.apply(input, gather_columns, own_columns, group, total)


def replicated(parameter: Tensor, group: Group) -> Tensor:
    """`parameter` itself, with its gradient summed over the ranks."""
    if group.size == 1 or not (parameter.requires_grad and torch.is_grad_enabled()):
        return parameter
    is_scheduled = not torch.compiler.is_compiling() and choice.may_have_run(group)
    if is_scheduled and choice.why_not_eager([parameter]) is None:
        return summed_later(parameter, group)
    return _Move.apply(parameter, _copy, all_reduce, group, 0)


def whole_length(shard: Tensor, group: Group, seq_len: int | None, uneven: bool = False) -> int:
    """The length of the sequence whose share is `shard`. With `uneven`, the ranks find it out."""
    if seq_len is None and uneven and group.size > 1:
        lengths = gather_rows(
            torch.full((1,), shard.shape[0], device=shard.device), group, group.size
        )
        total: Any = lengths.sum().item()
        if torch.compiler.is_compiling():
            torch_compat.check(total >= 0)
            torch_compat.check(group.shares(total)[group.rank] == shard.shape[0])
        elif (found := lengths.tolist()) != group.shares(total):
            raise ValueError(f"sequence shards of lengths {found} are not a torch.tensor_split")
        return total
    if seq_len is None:
        return shard.shape[0] * group.size
    if shard.shape[0] != (share := group.shares(seq_len)[group.rank]):
        raise group.refuse(
            ValueError(
                f"with seq_len={seq_len}, rank {group.rank} of {group.size} must hold {share} "
                f"steps, got {shard.shape[0]}"
            )
        )
    return seq_len


_Mover = Callable[[Tensor, Group, int], Tensor]


class _Move(torch.autograd.Function):
    """A move and its adjoint. `total` is the whole size of the sharded dimension."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, move: _Mover, adjoint: _Mover, group: Group, total: int
    ) -> Tensor:
        ctx.adjoint, ctx.group, ctx.total = adjoint, group, total
        return move(x, group, total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first_order_only()
        return ctx.adjoint(grad, ctx.group, ctx.total), None, None, None, None


def _same(x: Tensor, group: Group, total: int) -> Tensor:
    return x


def _copy(x: Tensor, group: Group, total: int) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _as_matrix(x: Tensor) -> Tensor:
    return as_rows(x) if x.dim() > 1 else x.reshape(x.numel(), 1)


def _row_splits(x: Tensor, group: Group, total: int) -> list[int]:
    return [share * math.prod(x.shape[1:-1]) for share in group.shares(total)]


def own_rows(whole: Tensor, group: Group, total: int) -> Tensor:
    return _copy(whole[group.own(total)], group, total)


def own_columns(whole: Tensor, group: Group, total: int) -> Tensor:
    return _copy(whole[..., group.own(total)], group, total)


def gather_rows(shard: Tensor, group: Group, total: int) -> Tensor:
    whole = shard.new_empty(total, *shard.shape[1:])
    ops.all_gather(
        _as_matrix(shard), _as_matrix(whole), _row_splits(shard, group, total), group.name
    )
    return whole


def gather_columns(shard: Tensor, group: Group, total: int) -> Tensor:
    whole = shard.new_empty(*shard.shape[:-1], total)
    ops.all_gather_columns(as_rows(shard), as_rows(whole), group.name)
    return whole


def reduce_scatter_rows(whole: Tensor, group: Group, total: int) -> Tensor:
    shard = whole.new_empty(group.shares(total)[group.rank], *whole.shape[1:])
    splits = _row_splits(whole, group, total)
    ops.reduce_scatter(_as_matrix(whole), _as_matrix(shard), splits, group.name)
    return shard


def all_reduce(x: Tensor, group: Group, total: int = 0) -> Tensor:
    out = x.new_empty(x.shape)
    ops.all_reduce(x.reshape(x.numel(), 1), out.view(x.numel(), 1), group.name)
    return out
