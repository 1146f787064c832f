"""Stands in for autograd's engine, which wants a real device. It runs nodes in the same order."""

import contextlib
import heapq
import itertools
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch

from tp_layers.kernels import torch_compat

_tasks = itertools.count()


@contextlib.contextmanager
def on_fake_devices():
    with mock.patch.object(torch.autograd, "grad", _backward):
        yield


def _backward(output, inputs, grad_output):
    """All gradients are computed. Only those of a graph of one node are returned."""
    if not _parents(output.grad_fn):
        return output.grad_fn.apply(grad_output)[-len(inputs) :]
    task, callbacks = next(_tasks), []
    private = {
        "graph_task_id": lambda: task,
        "will_execute": lambda node: True,
        "autograd_engine": SimpleNamespace(queue_callback=callbacks.append),
    }
    with mock.patch.multiple(torch_compat, **private), torch.no_grad():
        _run(output.grad_fn, output.output_nr, grad_output)
        for callback in callbacks:
            callback()


def _parents(node):
    return [(p, at) for p, at in node.next_functions if p and not hasattr(p, "variable")]


def _run(root, slot, grad):
    users, unvisited = Counter(), [root]
    while unvisited:
        for parent, _ in _parents(unvisited.pop()):
            users[parent] += 1
            unvisited += [parent] * (users[parent] == 1)
    grads, ready, ties = {root: {slot: grad}}, [(0, 0, root)], itertools.count()
    while ready:
        node = heapq.heappop(ready)[2]
        given = grads.pop(node)
        results = getattr(node, "apply", node)(*map(given.get, range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        if hasattr(node, "needs_input_grad"):  # a Function answers for its other arguments too
            needed = iter(r for r, is_needed in zip(results, node.needs_input_grad) if is_needed)  # noqa: B905
            results = [next(needed) if parent else None for parent, _ in node.next_functions]
        for (parent, at), result in zip(node.next_functions, results, strict=True):
            if parent not in users:
                continue
            sums = grads.setdefault(parent, {})
            if result is not None:
                sums[at] = sums[at] + result if at in sums else result
            users[parent] -= 1
            if not users[parent]:
                heapq.heappush(ready, (-parent._sequence_nr(), next(ties), parent))
