"""In how many chunks the tokens travel. All ranks come to the same answer.

Every further batch reads the experts' weights again, which on a fast link costs more than it hides.
With 0 there is one batch, and nothing is overlapped.
"""

import functools

import torch
from torch import Tensor

from tp_layers.kernels import settings
from tp_layers.kernels.moe.routing import Routing, forced_chunks
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.forward import forward
from tp_layers.schedule import choice, trials

# Rows of one expert, on average: to overlap at all, and in each chunk.
_ON_CPU = 16, 128
_ON_ACCELERATOR = 64, 1024


def chunk_count(x: Tensor, probs: Tensor, routing: Routing, experts: Experts) -> int:
    group = routing.group
    if not routing.can_overlap:
        return 0
    if forced := forced_chunks(group):
        return forced
    to_overlap, in_a_chunk = _ON_CPU if x.is_cpu else _ON_ACCELERATOR
    rows = routing.pairs // routing.placement.experts
    if rows < to_overlap:
        return 0
    if choice.is_timed(group, x):
        name = _size_class(x, routing, experts)
        return choice.once(group, name, lambda: _time(name, x, probs, routing, experts))
    if not x.is_cpu and choice.once(group, "one host", lambda: _is_one_host(routing, x)):
        return 0
    arriving = rows * (group.size - 1) // group.size
    return next((count for count in (4, 2) if arriving >= count * in_a_chunk), 1)


def _is_one_host(routing: Routing, like: Tensor) -> bool:
    return routing.group.consult(like, "hosts", lambda backend: len(set(backend.wire.hosts)) == 1)


def _size_class(x: Tensor, routing: Routing, experts: Experts) -> str:
    """It holds what all ranks agree on, and nothing that changes with the routing."""
    kind = "experts" if torch.is_grad_enabled() else "experts' forward"
    codec = routing.group.compress or settings.compress()
    dtype = f"{x.dtype} as {codec}" if codec else x.dtype
    tokens = 1 << (routing.tokens - 1).bit_length()
    _, features, width = experts.up.shape
    sizes = f"{routing.placement.experts} experts, width={width}, features={features}"
    return f"{kind} ({dtype}, up to {tokens} tokens, {sizes})"


def _time(name: str, x: Tensor, probs: Tensor, routing: Routing, experts: Experts) -> int:
    """On this call's own tokens and weights, detached, so that no gradient is touched."""

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(torch.is_grad_enabled())

    def detached(projection: Projection) -> Projection:
        return Projection(tuple(map(leaf, projection.weights)), as_stack=projection.as_stack)

    inputs = leaf(x), leaf(probs)
    copy = experts._replace(up=detached(experts.up), down=detached(experts.down))

    def run(count: int) -> None:
        y = forward(*inputs, routing, count, copy, lambda: None, routing.group)
        if y.requires_grad:
            torch.autograd.grad(y, [*inputs, *copy.up.weights, *copy.down.weights], y.detach())

    ways = {"no overlap": 0, "one chunk": 1, "2 chunks": 2, "4 chunks": 4}
    runs = {key: functools.partial(run, count) for key, count in ways.items()}
    with trials.apart_from_the_model(x.device):
        return ways[trials.fastest(name, runs, routing.group, x)]
