"""The fused linear layers as differentiable functions of their weight shards."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tp_layers.autograd import (
    ColumnLinear,
    JoinedColumns,
    Plan,
    RowLinear,
    autocast,
    gathered_product,
    reduced_product,
)
from tp_layers.collectives import moved, moved_back, replicated, whole_length
from tp_layers.groups import Ranks, group_for_call
from tp_layers.guards import check_is_shard
from tp_layers.kernels import torch_compat
from tp_layers.kernels.validation import check_first, check_like
from tp_layers.schedule import choice, lone
from tp_layers.schedule.layer import Deferral, Linear


def column_parallel_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Ranks = None,
    sequence_parallel: bool = True,
    seq_len: int | None = None,
    keep_gathered: bool = False,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
    sequence_dim: int = 0,
) -> Tensor:
    """[sequence share, ..., in] -> [sequence, ..., out share], for weight [out share, in].

    `seq_len` is the whole length, needed when shards are unequal. `keep_gathered` saves the
    gathered input for backward: W times the memory, and one gather fewer.
    """
    plan = Plan(group_for_call(group, backend, chunks, compress), sequence_parallel, keep_gathered)
    return column_along(sequence_dim, input, weight, bias, plan, seq_len)


def row_parallel_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Ranks = None,
    sequence_parallel: bool = True,
    uneven: bool = False,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
    sequence_dim: int = 0,
) -> Tensor:
    """[sequence, ..., in share] -> [sequence share, ..., out], for weight [out, in share].

    The bias is whole on every rank, and so is its gradient. `uneven` accepts a length that does
    not divide by the rank count.
    """
    tp = group_for_call(group, backend, chunks, compress)
    if bias is not None and sequence_parallel:
        bias = replicated(bias, tp)
    return row_along(sequence_dim, input, weight, bias, Plan(tp, sequence_parallel), uneven)


def column_along(
    dim: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Plan,
    seq_len: int | None,
    uneven: bool = False,
) -> Tensor:
    """`column` for a user's input, whose sequence is dimension `dim`."""
    dim = _dim_to_move(dim, input, plan)
    input = moved(input, dim)
    if plan.group is not None and plan.sequence_parallel:
        check_is_shard(input, plan.group)
    return moved_back(column(input, weight, bias, plan, seq_len, uneven), dim)


def row_along(
    dim: int, input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, uneven: bool
) -> Tensor:
    dim = _dim_to_move(dim, input, plan)
    return moved_back(row(moved(input, dim), weight, bias, plan, uneven), dim)


def _dim_to_move(dim: int, input: Tensor, plan: Plan) -> int:
    if dim == 0 or not plan.sequence_parallel or not isinstance(input, Tensor):
        return 0
    try:
        return checked_sequence_dim(dim, input.dim())
    except ValueError as error:
        raise error if plan.group is None else plan.group.refuse(error) from None


def checked_sequence_dim(dim: int, dims: int) -> int:
    if not -dims <= dim < dims - 1 or dim == -1:
        raise ValueError(
            f"the sequence must be a dimension before the features, got {dim} for a {dims}-D input"
        )
    return dim % dims


def column(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: Plan,
    seq_len: int | None = None,
    uneven: bool = False,
) -> Tensor:
    input, weight, bias = _operands(input, weight, bias, plan)
    if plan.group is not None and plan.sequence_parallel:
        seq_len = whole_length(input, plan.group, seq_len, uneven)
    else:
        seq_len = None
    if _needs_no_autograd():
        return gathered_product(plan, input, weight, bias, seq_len, keep=False)[0]
    if deferral := _deferral(input, (weight,), plan, seq_len, is_column=True):
        return lone.column(input, Linear((weight,), bias, plan, True), seq_len, deferral)
    return ColumnLinear.apply(input, weight, bias, plan, seq_len)


def columns(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    plan: Plan,
    seq_len: int | None,
) -> Sequence[Tensor]:
    """Several Columns of one input as one matmul, with one gather and one reduce-scatter."""
    input, weights, bias = _joined_operands(input, weights, biases, plan)
    if plan.group is not None and plan.sequence_parallel:
        seq_len = whole_length(input, plan.group, seq_len)
    if deferral := _deferral(input, weights, plan, seq_len, is_column=True):
        output = lone.column(input, Linear(weights, bias, plan, True), seq_len, deferral)
    else:
        output = JoinedColumns.apply(input, bias, plan, seq_len, *weights)
    # Unlike `split`'s, these parts may be changed in place. Nothing keeps the whole.
    return output.unsafe_split_with_sizes([weight.shape[0] for weight in weights], -1)


def row(
    input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, uneven: bool = False
) -> Tensor:
    input, weight, bias = _operands(input, weight, bias, plan)
    group = plan.group
    if group is not None and plan.sequence_parallel and not uneven and input.shape[0] % group.size:
        raise group.refuse(
            ValueError(
                f"a sequence of length {input.shape[0]} does not divide over {group.size} ranks; "
                "pad it, or build the layers with uneven=True"
            )
        )
    if _needs_no_autograd():
        return reduced_product(plan, input, weight, bias)
    if deferral := _deferral(input, (weight,), plan, None, is_column=False):
        return lone.row(input, Linear((weight,), bias, plan, False), deferral)
    return RowLinear.apply(input, weight, bias, plan)


def checked_linear(
    like: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    plan: Plan,
    is_column: bool,
) -> Linear:
    """For a stretch, which makes the input itself. It has the device and the dtype of `like`."""
    like = like.new_empty(0, weights[0].shape[1])
    _, weights, bias = _joined_operands(like, weights, biases, plan)
    return Linear(weights, bias, plan, is_column)


def _deferral(
    input: Tensor, weights: tuple[Tensor, ...], plan: Plan, seq_len: int | None, is_column: bool
) -> Deferral | None:
    if plan.group is None:
        return None
    if torch.compiler.is_compiling():
        choice.report_compiled()
        return None
    rows = math.prod(input.shape[:-1] if seq_len is None else (seq_len, *input.shape[1:-1]))
    return choice.for_layer(input, weights, plan, is_column, rows)


def _needs_no_autograd() -> bool:
    """As in decoding, where its overhead shows. Forward mode must reach it, to be refused."""
    return not torch.is_grad_enabled() and not torch_compat.in_forward_mode_ad()


def _joined_operands(
    input: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], plan: Plan
) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None]:
    """`_operands` for weights that are to be stacked. The biases already are."""
    checked = [_operands(input, weights[0], biases[0], plan)]
    input = checked[0][0]
    checked += [_operands(input, w, b, plan) for w, b in zip(weights[1:], biases[1:], strict=True)]
    bias = checked[0][2]
    if len(weights) > 1 and any(b is not None for b in biases):
        bias = torch.cat([w.new_zeros(w.shape[0]) if b is None else b for _, w, b in checked])
    return input, tuple(weight for _, weight, _ in checked), bias


def _operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checked, and cast as autocast would."""
    try:
        check_first("weight", weight, 2)
        weight = autocast(weight)
        input = autocast(input)
        check_like("input", input, weight)
        if input.dim() < 1 + plan.sequence_parallel or input.shape[-1] != weight.shape[1]:
            raise ValueError(
                f"input must have shape [sequence, ..., {weight.shape[1]}], got {list(input.shape)}"
            )
        if bias is not None:
            check_like("bias", bias := autocast(bias), weight, (weight.shape[0],))
            bias = bias.contiguous()
    except (TypeError, ValueError) as error:
        raise error if plan.group is None else plan.group.refuse(error) from None
    return input, weight, bias
