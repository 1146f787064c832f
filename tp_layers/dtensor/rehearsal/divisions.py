"""The ways to divide one unit over the ranks.

Only the Row's input is cut by a rule: by heads, or evenly. What a rank then needs of each Column
and each parameter is read from the gradient of its part of that input. So no fused layout, and no
sharing of keys between heads, has to be known.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_layers.dtensor import dense
from tp_layers.dtensor.local_heads import ByRank, LocalHeads
from tp_layers.dtensor.plan import head_size
from tp_layers.dtensor.rehearsal.hollow import noise
from tp_layers.dtensor.rehearsal.recording import Recording, parameter_names
from tp_layers.dtensor.rehearsal.units import Unit
from tp_layers.dtensor.shares import Cut, Shares, Span, chunk, spans_of, tensor_split, width
from tp_layers.dtensor.structure import is_within

# What transformers' modules call these sizes.
_HEADS = re.compile(r"(num|n)_?(attention_|attn_|q_|query_)?heads?")
_KEY_HEADS = re.compile(r"(num_|n_)?(kv|key_value)(_n)?_heads?")
_GROUP = re.compile(r"num_(key_value|kv)_groups|n_rep")
_WIDTH = re.compile(r"(embed|inner|kv)_dim|(hidden|all_head|split|q|kv)_size|d_model|dim")


class Indivisible(Exception):
    pass


class Division(NamedTuple):
    """Names are relative to the unit's block, so that it serves every unit of its kind."""

    heads: int  # or 0, for an MLP
    shares: dict[str, Shares]  # of the Columns' outputs and of the Row's input
    cuts: dict[str, Cut]  # of the other parameters
    local_heads: dict[str, LocalHeads]


def divisions(recording: Recording, unit: Unit, ranks: int) -> list[Division]:
    """The one that changes least comes first."""
    block = recording.block_of(unit.row)
    features = dense.in_features(recording.linears[unit.row])
    holders = {name: recording.modules[name] for name in unit.holders}
    heads, group = _count_heads(list(holders.values()), features)
    if heads:
        own_heads = _deal_heads(heads, group, ranks)
        size = features // heads
        runs = [(start * size, count * size) for start, count in own_heads]
    else:
        runs = [chunk(features, rank, ranks) for rank in range(ranks)]
    shares, cuts = _needs(recording, unit, runs)
    shares[unit.row] = tuple((run,) for run in runs)

    def relative(table: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(block): value for name, value in table.items()}

    options: list[dict[str, LocalHeads]] = [{}]
    if heads:
        widths = {dense.out_features(recording.linears[n]): shares[n] for n in unit.columns}
        widths[features] = shares[unit.row]
        sizes = _Sizes(heads, size, group, own_heads, widths)
        told = {n: sizes.tell(m, recording.arguments.get(n, {})) for n, m in holders.items()}
        options = [_without(told, **fields) for fields in _LEAST_FIRST]
        if all(count >= group for _, count in own_heads):  # then no size has to change
            options.insert(0, {})
    distinct = [option for at, option in enumerate(options) if option not in options[:at]]
    return [Division(heads, relative(shares), relative(cuts), relative(each)) for each in distinct]


_LEAST_FIRST: tuple[dict[str, Any], ...] = ({"config": (), "arguments": ()}, {"config": ()}, {})


def _without(told: dict[str, LocalHeads], **fields: Any) -> dict[str, LocalHeads]:
    left = {name: local._replace(**fields) for name, local in told.items()}
    return {name: local for name, local in left.items() if any(local[1:])}


def _integers(owner: Any, pattern: re.Pattern[str]) -> dict[str, int]:
    items = getattr(owner, "__dict__", {}).items()
    return {name: n for name, n in items if type(n) is int and n > 0 and pattern.fullmatch(name)}


def _count_heads(holders: list[Any], features: int) -> tuple[int, int]:
    """The query heads, or 0 for an MLP, and how many of them share a key head."""

    def first(pattern: re.Pattern[str], owners: list[Any]) -> int:
        return next((n for owner in owners for n in _integers(owner, pattern).values()), 0)

    size = next(filter(None, map(head_size, holders)), None)
    heads = first(_HEADS, holders) or (features // size if size else 0)
    if not heads or features % heads:
        return 0, 0
    configs = [getattr(holder, "config", None) for holder in holders]
    key_heads = first(_KEY_HEADS, holders + configs) or heads
    group = first(_GROUP, holders) or heads // key_heads
    return heads, group if group and heads % group == 0 else 1


def _deal_heads(heads: int, group: int, ranks: int) -> tuple[Span, ...]:
    """Whole groups. With fewer groups than ranks, each group has some ranks that divide it."""
    groups = heads // group
    if groups >= ranks:
        spans = (tensor_split(groups, rank, ranks) for rank in range(ranks))
        return tuple((start * group, count * group) for start, count in spans)
    if heads < ranks:
        raise Indivisible(f"it has fewer heads ({heads}) than there are ranks")
    dealt = []
    for index in range(groups):
        sharers = tensor_split(ranks, index, groups)[1]
        for sharer in range(sharers):
            start, count = tensor_split(group, sharer, sharers)
            dealt.append((index * group + start, count))
    return tuple(dealt)


def _needs(
    recording: Recording, unit: Unit, runs: list[Span]
) -> tuple[dict[str, Shares], dict[str, Cut]]:
    """What each rank needs, to compute its run of the Row's input."""
    block = recording.block_of(unit.row)
    names = sorted(name for name in unit.sources if is_within(name, block))
    latent = {name for column in unit.inner for name in recording.sources[column]}
    x = recording.inputs[unit.row][0]
    if not x.requires_grad or not all(recording.leaves[name].dim() for name in unit.columns):
        raise Indivisible("its features cannot be followed through its code")
    masks: dict[str, list[Tensor]] = {name: [] for name in names}
    for start, length in runs:
        part = x.narrow(-1, start, length)
        leaves = [recording.leaves[name] for name in names]
        try:
            grads = torch.autograd.grad(
                part, leaves, noise("", part.shape), retain_graph=True, materialize_grads=True
            )
        except (RuntimeError, TypeError) as error:
            raise Indivisible("its features cannot be followed through its code") from error
        for name, grad in zip(names, grads, strict=True):
            masks[name].append((grad != 0) | (name in latent))

    shares = {name: _shares_along(masks[name], -1) for name in unit.columns}
    if unused := [name for name, found in shares.items() if not found]:
        raise Indivisible(f"it leaves features of {unused[0].removeprefix(block)[1:]} unused")
    cuts = {name: _cut(masks[name]) for name in names if name not in recording.modules}
    return shares, cuts


def _shares_along(masks: list[Tensor], dim: int) -> Shares:
    """Empty unless every rank needs some indices, and every index is needed."""
    needed = torch.stack([m.movedim(dim, 0).reshape(m.shape[dim], -1).any(1) for m in masks])
    is_complete = needed.any(0).all() and needed.any(1).all()
    return tuple(map(spans_of, needed)) if is_complete else ()


def _cut(masks: list[Tensor]) -> Cut:
    for dim in range(masks[0].dim()):
        shares = _shares_along(masks, dim)
        if len(set(shares)) > 1:
            return Cut(dim, shares)
    return Cut()


class _Sizes(NamedTuple):
    heads: int
    size: int  # of a head
    group: int
    own_heads: tuple[Span, ...]
    widths: dict[int, Shares]  # by a layer's whole width

    def tell(self, module: Any, arguments: dict[str, Any]) -> LocalHeads:
        config = getattr(module, "config", None)
        per_head = []
        for position, name in enumerate(parameter_names(module)):
            value = arguments.get(name)
            if position and isinstance(value, Tensor) and value.dim() >= 3:
                dims = [dim for dim in (0, 1) if value.shape[dim] % self.heads == 0]
                per_head += [(position, name, dim) for dim in dims[:1] if not value.requires_grad]
        return LocalHeads(self.own_heads, self._local(module), self._local(config), (*per_head,))

    def _local(self, owner: Any) -> ByRank:
        counts = [count for _, count in self.own_heads]
        key_heads = [-(-count // self.group) for count in counts]
        widths = {total: list(map(width, shares)) for total, shares in self.widths.items()}
        keys = self.heads // self.group * self.size
        widths.setdefault(keys, [count * self.size for count in key_heads])
        known = (
            (_HEADS, {self.heads: counts}),
            (_KEY_HEADS, {self.heads // self.group: key_heads}),
            (_GROUP, {self.group: [min(count, self.group) for count in counts]}),
            (_WIDTH, widths),
        )
        return tuple(
            (name, tuple(local[whole]))
            for pattern, local in known
            for name, whole in _integers(owner, pattern).items()
            if whole in local and set(local[whole]) != {whole}
        )
