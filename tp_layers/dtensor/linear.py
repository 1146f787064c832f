"""The forward passes of a sharded nn.Linear."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tp_layers import functional
from tp_layers.autograd import Plan
from tp_layers.collectives import replicated
from tp_layers.dtensor import audit, moves
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.layer import Layer, layer_of
from tp_layers.dtensor.parameters import local, shard_of
from tp_layers.dtensor.shares import chunk
from tp_layers.kernels.comm.rounds import ceil_div


@audit.unwatched
def column_forward(module: nn.Linear, input: Tensor) -> Tensor:
    layer = layer_of(module)
    if getattr(input, "shared_input", None) is not None:
        output = input.shared_input.projection(module, input)  # type: ignore[attr-defined]
    elif isinstance(input, DTensor) or layer.sequence_dim is not None:
        output = _project_by_layout(module, input)
    else:
        (output,) = project([module], input, layer.leading if layer.takes_tokens else None)
    layer.seed_for(not layer.has_all_features, module, output)
    if layer.has_all_features:
        output = moves.gather_features(output, layer.group, module.out_features)
        return as_asked(output, layer, Replicate(), output.shape)
    output = audit.mark(output, Kind.FEATURES if layer.is_watched else Kind.PROVEN, layer.blocks)
    return as_asked(
        output, layer, Shard(output.dim() - 1), (*output.shape[:-1], module.out_features)
    )


def project(
    modules: Sequence[nn.Linear], x: Tensor, leading: tuple[int, ...] | None
) -> Sequence[Tensor]:
    """Each Column's output. x is whole, or with `leading` this rank's run of so many tokens."""
    layer, features = layer_of(modules[0]), sum(module.out_features for module in modules)
    plan = Plan(layer.group, leading is not None, features=features)
    if layer.is_inner and not layer.is_gathered:
        plan = Plan(None, False)
    if leading is None:
        return _products(modules, x, plan, None)
    outputs = _products(modules, x.flatten(0, -2), plan, math.prod(leading))
    return [rows.view(*leading, rows.shape[-1]) for rows in outputs]


def _products(
    modules: Sequence[nn.Linear], x: Tensor, plan: Plan, length: int | None
) -> Sequence[Tensor]:
    rows = math.prod(x.shape[:-1]) if length is None else length * math.prod(x.shape[1:-1])
    weights = []
    biases = []
    output_deals = []
    for module in modules:
        layer = layer_of(module)
        deal = None if layer.is_gathered else layer.deal  # gathering gives the stored order
        # Whichever is smaller moves: the output, as in decoding, or the weight. But features that
        # every rank needs are computed once, and not by each.
        moves_output = deal is not None and (rows < x.shape[-1] or deal.is_gather)
        weight, bias = column_operands(module, None if moves_output else deal)
        weights.append(weight)
        biases.append(bias)
        output_deals.append(deal if moves_output else None)
    if len(modules) > 1:
        outputs = functional.columns(x, weights, biases, plan, length)
    else:
        outputs = [functional.column(x, weights[0], biases[0], plan, length)]
    return [moves.dealt(y, -1, deal) for y, deal in zip(outputs, output_deals, strict=True)]


def stored_weight(module: nn.Module) -> Tensor:
    """This rank's shard, as [out, in]."""
    weight = shard_of(module)
    return weight.T if layer_of(module).is_transposed else weight


def column_operands(
    module: nn.Module, deal: moves.BlockAllToAll | None
) -> tuple[Tensor, Tensor | None]:
    bias = shard_of(module, "bias")
    weight = moves.dealt(stored_weight(module), 0, deal)
    return weight, None if bias is None else moves.dealt(bias, 0, deal)


def row_weight(module: nn.Module) -> Tensor:
    layer = layer_of(module)
    return moves.dealt(stored_weight(module), 1, None if layer.is_gathered else layer.deal)


def _project_by_layout(module: nn.Linear, input: Tensor) -> Tensor:
    """For a DTensor, or for a tensor that the style declares to be an equal shard."""
    layer = layer_of(module)
    if not isinstance(input, DTensor):
        assert layer.sequence_dim is not None
        dim = sequence_dim(layer, input.dim())
        length = input.shape[dim] * layer.group.size
    elif isinstance(placement := input.placements[0], Shard) and placement.dim < input.dim() - 1:
        dim, length, input = placement.dim, input.shape[placement.dim], input.to_local()
    else:  # DTensor sums the gradient, once for all the layers that take this input
        whole = (
            input.redistribute(placements=[Replicate()]) if not placement.is_replicate() else input
        )
        return _products(
            [module], whole.to_local(grad_placements=[Partial()]), Plan(None, False), None
        )[0]
    longest = ceil_div(length, layer.group.size)
    shard = moves.padded(input, dim, longest).movedim(dim, 0)
    plan = Plan(layer.group, True, features=module.out_features)
    (output,) = _products([module], shard, plan, longest * layer.group.size)
    return moves.trimmed(output, 0, length).movedim(0, dim).contiguous()


@audit.unwatched
def row_forward(module: nn.Linear, input: Tensor) -> Tensor:
    layer = layer_of(module)
    if isinstance(input, DTensor):
        input = input.redistribute(placements=[Shard(input.dim() - 1)]).to_local()
    elif layer.has_all_features:
        input = moves.split_features(input, layer.group)
    weight = row_weight(module)
    bias = local(module.bias, Replicate())
    leading = layer.leading
    if input.shape[-1] != weight.shape[1] and layer.name:
        problem = f"it got {input.shape[-1]} features, and this rank's share is {weight.shape[1]}"
        cure = "'rowwise' follows 'colwise', and 'rowwise_split_input' takes all features"
        raise layer.group.refuse(audit.refusal(layer.name, f"{problem}; {cure}"))
    scatters = leading is not None or layer.sequence_dim is not None
    if bias is not None and scatters:
        bias = replicated(bias, layer.group)
    plan = Plan(layer.group, scatters, features=module.in_features)
    layer.seed_for(scatters, module, input)
    if layer.region is not None and leading is not None:
        if tuple(input.shape[:-1]) not in (leading, (math.prod(leading),)):
            problem = (
                f"it got shape {list(input.shape)} in a block whose tokens are {list(leading)}"
            )
            raise layer.group.refuse(
                audit.refusal(layer.name, f"{problem}; pass sequence_parallel=False")
            )
        return layer.region.as_shard(functional.row(input.flatten(0, -2), weight, bias, plan, True))
    return reduced(lambda terms: functional.row(terms, weight, bias, plan), input, layer)


def reduced(reduce: Any, terms: Tensor, layer: Layer) -> Tensor:
    """`reduce(terms)` in the style's layout. With a `sequence_dim`, it scatters dimension 0."""
    if layer.sequence_dim is None:
        output = reduce(terms)
        return as_asked(output, layer, Replicate(), output.shape)
    dim, group = sequence_dim(layer, terms.dim()), layer.group
    length = terms.shape[dim]
    even = moves.padded(terms, dim, ceil_div(length, group.size) * group.size)
    output = moves.trimmed(
        reduce(even.movedim(dim, 0)), 0, chunk(length, group.rank, group.size)[1]
    )
    output = output.movedim(0, dim).contiguous()
    return as_asked(output, layer, Shard(dim), (*terms.shape[:-1], output.shape[-1]))


def sequence_dim(layer: Layer, dims: int) -> int:
    assert layer.sequence_dim is not None
    return functional.checked_sequence_dim(layer.sequence_dim, dims)


def as_asked(output: Tensor, layer: Layer, placement: Placement, shape: Sequence[int]) -> Tensor:
    return output if layer.use_local_output else as_dtensor(output, layer, placement, shape)


def as_dtensor(shard: Tensor, layer: Layer, placement: Placement, shape: Sequence[int]) -> Tensor:
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(
        shard, layer.mesh, [placement], shape=torch.Size(shape), stride=stride
    )
