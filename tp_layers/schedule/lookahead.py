"""What a backward pass will do next, read from autograd's graph.

Of the nodes that are ready, autograd runs the one that was made last. So visiting a node's
ancestors by falling sequence number gives the order in which they will run.
"""

import bisect
import functools
import heapq
import sys
from typing import Any

from tp_layers.kernels import torch_compat

Node = Any  # of autograd. Those of our matmuls have a `use`

_LAYERS_AHEAD = 4  # one transformer block's linears

# Nodes that no weight gradient may be deferred past, by a part of their name.
_FENCES = (
    "PostBackward",  # FSDP2 and DeepSpeed reduce the gradients of the module that ends here
    "FSDPBackward",  # as does Megatron's FSDP
    "BackwardHook",  # a module's backward hook may read them
    "Graphed",  # replaying a captured graph overwrites the tensors that another has returned
    "Cudagraph",
)


class Lookahead:
    def __init__(self) -> None:
        self.upcoming: list[Node] = []  # our next matmuls, in the order in which they will run
        self._found: list[tuple[int, int, Node]] = []  # those and later ones, with their keys
        self._frontier: list[tuple[int, int, Node]] = []  # a heap of nodes yet to visit
        self._seen: set[Node] = set()
        self._fences: list[int] = []
        self._horizon = sys.maxsize  # no node above this sequence number is unvisited

    def move_to(self, node: Node, chunks: int) -> None:
        """`node` is running. A layer has as many nodes as `chunks`."""
        now = torch_compat.sequence_nr(node)
        count = _LAYERS_AHEAD * chunks
        if node not in self._seen:  # the first, or one on another branch
            self._push(node)
        found = self._found
        del found[: bisect.bisect(found, (-now, sys.maxsize))]
        while self._frontier and (len(found) < count or self._frontier[0] < found[count - 1]):
            self._visit_next(now)
        self.upcoming = [each for _, _, each in found[:count]]
        self._fences = [fence for fence in self._fences if fence < now]
        if len(found) >= count:
            self._horizon = -found[count - 1][0]

    def has_seen(self, node: Node) -> bool:
        return node in self._seen

    def deadline(self, number: int) -> int:
        """The lowest sequence number to which a gradient of the node `number` may be deferred."""
        fences = (fence + 1 for fence in self._fences if fence < number)
        return min(number, max([self._horizon, *fences]))

    def _visit_next(self, now: int) -> None:
        entry = heapq.heappop(self._frontier)
        number = -entry[0]
        node = entry[2]
        self._horizon = number
        name = node.name()
        if _is_fence(name):
            self._fences.append(number)
        elif number < now and hasattr(node, "use"):
            bisect.insort(self._found, entry)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in self._seen and not hasattr(parent, "variable"):
                self._push(parent)

    def _push(self, node: Node) -> None:
        self._seen.add(node)
        heapq.heappush(self._frontier, (-torch_compat.sequence_nr(node), len(self._seen), node))


@functools.cache
def _is_fence(name: str) -> bool:
    return any(part in name for part in _FENCES)
