"""Turning the schedule across layers on where it would not help, and seeing what it did."""

import contextlib
import os
from unittest import mock

from tp_layers.schedule import deferred_wgrad, stretch
from tp_layers.schedule.layer import Linear


def force(parts="stretch", backend="pipeline"):
    """On `pipeline`, transfers really stay open, as they do between hosts."""
    os.environ["TP_LAYERS_SCHEDULE"] = parts
    os.environ["TP_LAYERS_BACKEND"] = backend


@contextlib.contextmanager
def stretches():
    """Fills a list with each stretch's transfers, as in "row column row column"."""
    seen = []
    run = stretch.run

    def name(step):
        if isinstance(step, Linear):
            return "column" if step.is_column else "row"
        return step.name.lower() if isinstance(step, stretch.Move) else None

    def spy(chunks, inputs, steps, deferral):
        seen.append(" ".join(filter(None, map(name, steps))))
        return run(chunks, inputs, steps, deferral)

    with mock.patch.object(stretch, "run", spy):
        yield seen


@contextlib.contextmanager
def deferrals():
    """Counts the calls of layers whose weight gradients are to be deferred."""
    with mock.patch.object(deferred_wgrad, "begin", wraps=deferred_wgrad.begin) as begin:
        yield begin
