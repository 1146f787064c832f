"""The routed experts of one layer: dispatch, two GEMMs, and combine.

A token travels once to each rank that holds any of its experts, with its weights for all of that
rank's. There it is copied for each expert, and their results are summed before they return.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tp_layers.autograd import autocast
from tp_layers.kernels.moe.routing import Routing
from tp_layers.kernels.runtime.group import Group
from tp_layers.kernels.validation import check_like
from tp_layers.moe.chunk_count import chunk_count
from tp_layers.moe.experts import Experts
from tp_layers.moe.forward import forward


@torch.compiler.disable(reason="the experts' shapes depend on the routing")
def routed_experts(
    x: Tensor,
    probs: Tensor,
    routing: Routing,
    experts: Experts,
    meanwhile: Callable[[], object] = lambda: None,
    neighbours: Group | None = None,
) -> Tensor:
    """x [tokens, width] and probs [tokens, experts] -> Σ over each token's chosen experts.

    `meanwhile` runs while the last results travel. `neighbours` is the group of the linear layers
    around this one, whose transfers then hide its weight gradients, as its transfers hide theirs.
    """
    x = autocast(x)
    experts = experts._replace(up=experts.up.autocast(), down=experts.down.autocast())
    _check(x, probs, routing, experts)
    chunks = chunk_count(x, probs, routing, experts)
    return forward(x, probs, routing, chunks, experts, meanwhile, neighbours or routing.group)


def _check(x: Tensor, probs: Tensor, routing: Routing, experts: Experts) -> None:
    group = routing.group
    count, _, width = experts.up.shape
    try:
        check_like("the experts' input", x, experts.up.weights[0], (len(routing.chosen), width))
        check_like("the router's weights", probs, x, routing.chosen.shape, dtype=probs.dtype)
        if count != (wanted := len(routing.placement.experts_of(group.rank))):
            raise ValueError(f"rank {group.rank} must hold {wanted} experts, got {count}")
    except (TypeError, ValueError) as error:
        raise group.refuse(error) from None
