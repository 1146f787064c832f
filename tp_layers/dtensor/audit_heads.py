"""Following the dimension of the heads through an attention, which must treat each head alone.

Where a function is not known here, the trail ends, and what comes after it is trusted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tp_layers.dtensor import audit_rules as rules
from tp_layers.dtensor.audit_rules import Call, Heads, Kind, Layout, Unsound, names

_MOVES = names("transpose swapaxes swapdims permute movedim moveaxis mT")
_PRODUCTS = names("matmul bmm baddbmm scaled_dot_product_attention")
_BROADCASTS = names("expand expand_as broadcast_to")
_MIXES = rules.REDUCTIONS | rules.NORMS | names("softmax log_softmax cumsum normalize layer_norm")
_SHIFTS = {"roll": (2, "dims"), "flip": (1, "dims")}


class Operand(NamedTuple):
    tensor: Tensor
    heads_dim: int  # from the end


def on_heads(call: Call, x: Tensor, layout: Layout) -> Layout:
    if call.name in rules.VIEWS and call.results[0].shape == layout.shape:
        return Layout(Kind.FEATURES, layout.shape)
    if layout.heads is None:
        return layout
    return layout._replace(heads=_follow(call, x, layout.heads))


def _follow(call: Call, x: Tensor, heads: Heads) -> Heads | None:
    out = call.results[0]
    if rules.is_elementwise(call.name) or call.name in _BROADCASTS:
        return heads if out.shape[heads.dim] == x.shape[heads.dim] else None
    if call.name in rules.VIEWS:
        return _viewed(x, out, heads)
    if call.name in _MOVES:
        return _moved(call, x, heads)
    if call.name in _PRODUCTS:
        is_batch = heads.dim < -2 and out.shape[heads.dim] == x.shape[heads.dim]
        return heads if is_batch else None
    if call.name == "einsum":
        letter, _, result = _letters(call, x, heads)
        if letter and letter not in result and x.shape[heads.dim] == heads.count * heads.within:
            raise Unsound("mixes heads")
        return heads._replace(dim=result.index(letter) - len(result)) if letter else None
    if call.name == "getitem":
        return _indexed(call, x, heads)
    return _along_dims(call, x, heads)


def _viewed(x: Tensor, out: Tensor, heads: Heads) -> Heads | None:
    """A view keeps the order of the elements, and so the distance from one head to the next."""
    if heads.count == 1:  # it might be any dimension of size 1
        return heads if out.shape == x.shape else None
    step = math.prod(x.shape[heads.dim :][1:]) * heads.within
    for dim in range(-1, -out.dim() - 1, -1):
        inner = math.prod(out.shape[dim:][1:])
        if inner and step % inner == 0 and (inner * out.shape[dim]) % (step * heads.count) == 0:
            return Heads(dim, heads.count, step // inner)
    return None


def _moved(call: Call, x: Tensor, heads: Heads) -> Heads:
    sizes = range(2, 2 + x.dim())  # all different, so that each names its dimension
    moved = call.function(torch.empty(*sizes, device="meta"), *call.args[1:], **call.kwargs)
    return heads._replace(dim=moved.shape.index(sizes[heads.dim]) - moved.dim())


def _indexed(call: Call, x: Tensor, heads: Heads) -> Heads | None:
    index = list(call.args[1]) if isinstance(call.args[1], tuple) else [call.args[1]]
    if not all(item is ... or item is None or isinstance(item, slice | int) for item in index):
        return None
    rest = [slice(None)] * (x.dim() - sum(item is not ... and item is not None for item in index))
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = rest
    position = [at for at, item in enumerate(index) if item is not None][heads.dim]
    item = index[position]
    if isinstance(item, int) or item.step not in (None, 1):  # a loop over heads, or q from qkv
        return None
    if len(range(x.shape[heads.dim])[item]) not in (1, x.shape[heads.dim]):
        _refuse_cut(x, heads)
    after = sum(not isinstance(item, int) for item in index[position:])
    kept = call.results[0].shape[-after] == x.shape[heads.dim]
    return heads._replace(dim=-after) if kept else None


def _along_dims(call: Call, x: Tensor, heads: Heads) -> Heads | None:
    out, own = call.results[0], heads.dim % x.dim()
    if call.name in _SHIFTS:
        given = call.argument(*_SHIFTS[call.name])
        dims = {dim % x.dim() for dim in ([given] if isinstance(given, int) else given or [own])}
    elif call.name == "repeat_interleave":
        dim = call.argument(2, "dim")
        if not isinstance(dim, int) or not isinstance(repeats := call.argument(1, "repeats"), int):
            return None
        return heads._replace(within=heads.within * repeats) if dim % x.dim() == own else heads
    elif (found := rules.dims_of(call, x)) is not None:
        dims = found
    elif call.name in _MIXES and out.dim() == 0:
        raise Unsound("mixes heads")
    else:
        return None
    if own not in dims:
        dropped = sum(dim > own for dim in dims) if out.dim() < x.dim() else 0
        return heads._replace(dim=heads.dim + dropped)
    if call.name in _MIXES or call.name in _SHIFTS:
        raise Unsound("mixes heads")
    if call.name != "cat" and any(part.shape[own] > 1 for part in call.results):
        _refuse_cut(x, heads)
    return None


def _refuse_cut(x: Tensor, heads: Heads) -> None:
    if x.shape[heads.dim] == heads.count * heads.within:  # else it may cut the batch
        raise Unsound("picks some of the heads")


def _letters(call: Call, x: Tensor, heads: Heads) -> tuple[str, list[Operand], str]:
    """Of an einsum: the heads' letter, the operands that have it, and the result's letters."""
    equation, *tensors = call.args
    tensors = list(tensors[0]) if isinstance(tensors[0], tuple | list) else tensors
    if not isinstance(equation, str) or "..." in equation or "->" not in equation:
        return "", [], ""
    left, _, result = equation.replace(" ", "").partition("->")
    terms = list(zip(left.split(","), tensors, strict=True))
    letter = next(term[heads.dim] for term, tensor in terms if tensor is x)
    found = [Operand(t, term.index(letter) - len(term)) for term, t in terms if letter in term]
    return letter, found, result


def per_head(call: Call, x: Tensor, layout: Layout, others: list[Tensor]) -> list[Tensor]:
    """Those of the replicated operands that give each of this rank's heads other values."""
    heads = layout.heads
    if heads is None or heads.count == 1:
        return []
    if call.name == "einsum":
        operands = [o for o in _letters(call, x, heads)[1] if any(o.tensor is t for t in others)]
    elif rules.is_elementwise(call.name) or (call.name in _PRODUCTS and heads.dim < -2):
        operands = [Operand(tensor, heads.dim) for tensor in others]
    else:
        return []
    found = []
    for tensor, dim in operands:
        if tensor.dim() >= -dim and tensor.shape[dim] == x.shape[heads.dim] and not tensor.is_meta:
            by_head = tensor.movedim(dim, 0).unflatten(0, (-1, heads.count, heads.within))
            if not torch.equal(by_head, by_head[:, :1].expand_as(by_head)):
                found.append(tensor)
    return found
