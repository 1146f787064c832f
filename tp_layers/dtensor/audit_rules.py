"""Which torch functions give, on a shard, that shard of what they give on the whole."""

import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Kind(Enum):
    TOKENS = "this rank's tokens only"
    FEATURES = "this rank's features only"
    HEADS = "this rank's heads only"
    PROVEN = "this rank's heads or features only"  # a rehearsal has shown that its code may
    SUMMED = "a parameter whose gradient is summed over the ranks"
    STAND_IN = "an input that only its projections gather"


class Heads(NamedTuple):
    """Dimension `dim`, counted from the end, runs over [anything, count, within]."""

    dim: int
    count: int  # type: ignore[assignment]
    within: int = 1


class Layout(NamedTuple):
    kind: Kind
    shape: tuple[int, ...] = ()  # of the projection that features or heads came from
    blocks: tuple[int, ...] = ()  # the widths in a fused projection
    heads: Heads | None = None  # as long as it is known where they are


class Unsound(Exception):
    """Its text continues "`op` ..."."""


class Call(NamedTuple):
    function: Callable[..., Any]
    name: str  # without underscores around it
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Tensor]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These take nothing but a dtype, a device or a shape from the tensors after the first.
FIRST_ONLY = names("to type_as view_as reshape_as expand_as")
DROPOUTS = names("dropout alpha_dropout bernoulli rand_like randn_like")
_ELEMENTWISE = DROPOUTS | names(
    "to type type_as float double half bfloat16 bool cpu cuda contiguous clone detach copy data "
    "requires_grad empty_like zeros_like ones_like full_like where masked_fill radd rsub rmul rdiv "
    "rpow iadd isub imul idiv truediv rtruediv itruediv and or invert gelu silu mish elu softplus "
    "leaky_relu relu6 hardtanh hardswish hardsigmoid log_sigmoid softsign"
)
VIEWS = names("view reshape flatten unflatten view_as reshape_as squeeze unsqueeze")
REDUCTIONS = names("mean sum var std var_mean std_mean amax amin max min logsumexp")
NORMS = names("norm linalg_norm linalg_vector_norm")
_SPLITS = names("chunk split tensor_split split_with_sizes")
# The position of `dim`, and its default.
_DIM = {
    **dict.fromkeys(REDUCTIONS | names("softmax log_softmax cumsum"), (1, None)),
    **dict.fromkeys(NORMS, (2, None)),
    **dict.fromkeys(_SPLITS, (2, 0)),
    "cat": (1, 0),
    "narrow": (1, None),
    "normalize": (2, 1),
    "glu": (1, -1),
}


@functools.cache
def is_elementwise(name: str) -> bool:
    if name in _ELEMENTWISE or name in _DIM:
        return name in _ELEMENTWISE
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(op, overload).tags for overload in overloads)


def dims_of(call: Call, x: Tensor) -> set[int] | None:
    """The dimensions that the call mixes or cuts, if it is known to leave the others alone."""
    if call.name in ("layer_norm", "rms_norm"):
        shape = call.argument(1, "normalized_shape")
        return set(range(x.dim() - (1 if isinstance(shape, int) else len(shape)), x.dim()))
    if call.name == "linear":
        return {x.dim() - 1}
    if call.name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        if not all(item is ... or isinstance(item, slice | int) for item in index):
            return None
        ellipsis = index.index(...) if ... in index else len(index)
        return {
            at if at < ellipsis else x.dim() - len(index) + at
            for at, item in enumerate(index)
            if item is not ... and item != slice(None)
        }
    if call.name not in _DIM:
        return None
    position, default = _DIM[call.name]
    dim = call.argument(position, "dim", default)
    if not isinstance(dim, int | tuple | list) or isinstance(dim, bool):
        return None
    return {d % x.dim() for d in ([dim] if isinstance(dim, int) else dim)}


def on_tokens(call: Call, x: Tensor, layout: Layout) -> Layout:
    """x is [1, tokens, features]. Each token must be treated alone."""
    out = call.results[0]
    if is_elementwise(call.name) or (call.name in VIEWS and out.shape[-1:] == x.shape[-1:]):
        return layout
    dims = dims_of(call, x)
    if dims is not None and dims <= {x.dim() - 1} and out.dim() == x.dim():
        return layout
    raise Unsound("may mix tokens")


def on_features(call: Call, x: Tensor, layout: Layout) -> Layout:
    """x is [..., features]. Each feature must be treated alone, until they are cut into heads."""
    out, last = call.results[0], x.dim() - 1
    if is_elementwise(call.name):
        return layout
    if call.name in VIEWS:
        return _viewed(call, x, layout)
    dims = dims_of(call, x)
    if dims is not None and last not in dims:
        return layout
    if layout.blocks and dims == {last}:
        widths = tuple(part.shape[-1] for part in call.results)
        if layout.blocks == (widths * 2 if call.name == "glu" else widths):
            return Layout(Kind.FEATURES, tuple(out.shape))
    if call.name in _SPLITS:
        raise Unsound("cuts a fused projection (give its style the same `blocks=`)")
    raise Unsound("may mix features")


def _viewed(call: Call, x: Tensor, layout: Layout) -> Layout:
    """A rank has fewer heads than the model believes, so the view must leave their number open."""
    shape, width = call.results[0].shape, x.shape[-1]
    if call.name == "unflatten":
        sizes = [*shape[: call.args[1] % x.dim()], *call.argument(2, "sizes")]
    else:
        sizes = list(call.args[1:] or call.kwargs.values())
        sizes = list(sizes[0]) if sizes and isinstance(sizes[0], tuple | list) else sizes
    takes_sizes = call.name in ("view", "reshape", "unflatten")
    at = sizes.index(-1) if takes_sizes and -1 in sizes else None
    if at is not None and x.dim() - 2 <= at < len(shape) - 1:
        heads = Heads(at - len(shape), shape[at])
        if not layout.blocks and math.prod(shape[at:]) == width and len(shape) > x.dim():
            return Layout(Kind.HEADS, tuple(x.shape), heads=heads)
        if at and layout.blocks == (math.prod(shape[at:]),) * shape[at - 1]:
            return Layout(Kind.HEADS, (*x.shape[:-1], layout.blocks[0]), heads=heads)
    if shape[-1:] == (width,):
        return layout
    raise Unsound("must give -1 for the number of heads, as in view(batch, length, -1, head_dim),")
