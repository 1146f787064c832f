"""What a backward pass will do next, read from autograd's graph.

Of the nodes that are ready, autograd runs the one that was made last. So visiting a node's
ancestors by falling sequence number gives the order in which they will run.
"""

import heapq
import itertools
from collections import deque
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
_LEAF = "torch::autograd::AccumulateGrad"


class Lookahead:
    def __init__(self) -> None:
        self.upcoming: deque[Node] = deque()  # our matmuls, in the order in which they will run
        self._frontier: list[tuple[int, int, Node]] = []  # a heap, by falling sequence number
        self._seen: set[Node] = set()
        self._ties = itertools.count()
        self._fences: list[int] = []
        self._now = 0
        self._reached = 0  # the lowest sequence number that has been visited

    def move_to(self, node: Node, chunks: int) -> None:
        """`node` is running. A layer has as many nodes as `chunks`."""
        self._now = torch_compat.sequence_nr(node)
        if node not in self._seen:  # the first, or one on another branch
            self.upcoming.clear()
            self._frontier.clear()
            self._seen.clear()
            self._push(node)
        while self.upcoming and torch_compat.sequence_nr(self.upcoming[0]) >= self._now:
            self.upcoming.popleft()
        while self._frontier and len(self.upcoming) < _LAYERS_AHEAD * chunks:
            self._visit_next()

    def has_seen(self, node: Node) -> bool:
        return node in self._seen

    def deadline(self, number: int) -> int:
        """The lowest sequence number to which a gradient of the node `number` may be deferred."""
        self._fences = [fence for fence in self._fences if fence < self._now]
        passed = (fence + 1 for fence in self._fences if fence < number)
        return min(number, max([self._reached, *passed]))

    def _visit_next(self) -> None:
        negated, _, node = heapq.heappop(self._frontier)
        self._reached = -negated
        if hasattr(node, "use"):
            if self._reached < self._now:
                self.upcoming.append(node)
        elif any(map(node.name().__contains__, _FENCES)):
            self._fences.append(self._reached)
        for parent, _ in node.next_functions:
            if parent is not None and parent not in self._seen and parent.name() != _LEAF:
                self._push(parent)

    def _push(self, node: Node) -> None:
        self._seen.add(node)
        heapq.heappush(self._frontier, (-torch_compat.sequence_nr(node), next(self._ties), node))
