"""The routed experts against every expert on every token, in fp64: the output and each gradient."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional

from tp_layers.kernels.moe.routing import Placement, count_tokens
from tp_layers.kernels.runtime.group import group_of
from tp_layers.moe.experts import Experts, Projection
from tp_layers.moe.layer import routed_experts
from tp_layers.recipes.verify.layer_cases import TOLERANCES
from tp_layers.recipes.verify.setting import Setting, expect

_FEATURES = 24  # of an expert, on each rank that holds a part of it


def check_experts(
    at: Setting,
    tokens: list[int],  # each rank's
    experts: int,
    top_k: int = 2,
    favoured: int | None = None,  # only so many of the first experts are ever chosen
    width: int = 16,
    ranks_per_run: int = 1,
    stacked: bool = False,
    frozen: Collection[str] = (),
    call: Callable[..., Tensor] = lambda layer, *inputs: layer(*inputs),
    tolerance: float | None = None,
    seed: int = 0,
) -> list[Tensor | None]:
    """Returns this rank's output and gradients. A tenth of the tokens have no expert at all."""
    torch.manual_seed(seed)
    total = sum(tokens)
    features = _FEATURES * ranks_per_run
    shapes = {
        "x": (total, width),
        "probs": (total, experts),
        "up": (experts, features, width),
        "up_bias": (experts, features),
        "down": (experts, width, features),
        "down_bias": (experts, width),
    }
    whole = {name: torch.randn(shape, dtype=torch.float64) / 3 for name, shape in shapes.items()}
    for name, tensor in whole.items():
        tensor.requires_grad_(name not in frozen)
    best = torch.rand(total, favoured or experts).topk(top_k).indices
    chosen = torch.zeros(total, experts, dtype=torch.bool).scatter(1, best, True)
    chosen &= torch.rand(total, 1) > 0.1
    dy = torch.randn(total, width, dtype=torch.float64)

    hidden = (torch.einsum("tw,efw->tef", whole["x"], whole["up"]) + whole["up_bias"]).tanh()
    # Each rank that holds a part of an expert adds the whole bias, as in Megatron.
    each = torch.einsum("tef,ewf->tew", hidden, whole["down"]) + ranks_per_run * whole["down_bias"]
    y = torch.einsum("te,tew->tw", whole["probs"] * chosen, each)
    y.backward(dy)

    placement = Placement(experts, at.size // ranks_per_run, ranks_per_run)
    own_experts = placement.experts_of(at.rank)
    run = slice(own_experts.start, own_experts.stop)
    first = at.rank % ranks_per_run * _FEATURES
    part = slice(first, first + _FEATURES)
    rows = slice(sum(tokens[: at.rank]), sum(tokens[: at.rank + 1]))
    cuts: dict[str, tuple[slice, ...]] = {"x": (rows,), "probs": (rows,), "up": (run, part)}
    cuts |= {"up_bias": (run, part), "down": (run, slice(None), part), "down_bias": (run,)}
    own = {
        name: at.here(tensor[cuts[name]]).contiguous().requires_grad_(tensor.requires_grad)
        for name, tensor in whole.items()
    }

    def projection(name: str) -> Projection:
        if stacked:
            return Projection((own[name],), own[f"{name}_bias"], as_stack=lambda stack: stack)
        return Projection(own[name].unbind(), own[f"{name}_bias"])

    def layer(x: Tensor, probs: Tensor) -> Tensor:
        group = group_of(at.group, at.backend, at.chunks, at.compress)
        routing = count_tokens(group, placement, chosen[rows].to(at.device))
        weights = Experts(projection("up"), _activation, projection("down"))
        return routed_experts(x, probs, routing, weights)

    own_y = call(layer, own["x"], own["probs"])
    own_y.backward(dy[rows].to(own_y))

    tolerance = tolerance or TOLERANCES[at.dtype]
    expect("output", own_y, y[rows], tolerance)
    for name, tensor in whole.items():
        wanted = None if tensor.grad is None else tensor.grad[cuts[name]]
        if wanted is not None and name == "down_bias":
            wanted = wanted / ranks_per_run
        expect(f"{name} gradient", own[name].grad, wanted, tolerance)
    return [own_y.detach(), *(tensor.grad for tensor in own.values())]


def _activation(hidden: Tensor, probs: Tensor) -> Tensor:
    return functional.tanh(hidden) * probs[:, None]
