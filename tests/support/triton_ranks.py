"""Ranks that have Triton. No other test does: torch and Megatron act differently beside it.

`make test` installs it into a folder of its own in the virtual environment.
"""

import dataclasses
import functools
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tp_layers.kernels.backends.triton.backend import TritonBackend
from tp_layers.kernels.backends.triton.peer_memory import PeerMemory
from tp_layers.kernels.backends.triton.protocol import MOST_RANKS
from tp_layers.kernels.runtime.group import group_of

FOLDER = Path(sys.prefix, "triton")

needs_triton = pytest.mark.skipif(
    not (FOLDER / "triton").is_dir() and importlib.util.find_spec("triton") is None,
    reason="Triton is not installed",
)


def import_triton():
    """On ranks only. It cannot be undone, so no other module's test may get them."""
    sys.path.insert(0, str(FOLDER))
    return importlib.import_module("triton")


def interpret(self_check=False):
    os.environ["TRITON_INTERPRET"] = "1"
    import_triton()
    TritonBackend.trusted = not self_check  # its matrices take seconds here
    _speed_up()


@functools.cache
def _speed_up():
    """The interpreter patches Triton's language again for every call inside a kernel, and works
    out checks for overflow that it never asserts. Together they are most of its time."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch = interpreter._patch_lang
    nothing_to_restore = interpreter._LangPatchScope()
    patch_module = functools.cache(lambda name: patch(functions[name]))
    functions = {}

    def patch_once(function):
        functions[function.__module__] = function
        patch_module(function.__module__)
        return nothing_to_restore

    interpreter._patch_lang = patch_once


def opened(device):
    """The default group's `triton` backend."""
    return group_of(None).communicator.backends.open(TritonBackend, device)


def lone_workspace(machine, ranks, size, device):
    """Rank 1's, in a process that holds every rank's memory and has no peers to answer it."""
    from tp_layers.kernels.backends.triton.workspace import Workspace

    memory = PeerMemory()
    memory.of_ranks = list(torch.empty(ranks, size, dtype=torch.uint8, device=device))
    memory.report = torch.zeros(MOST_RANKS, dtype=torch.int64, device=device)
    wire = SimpleNamespace(rank=1, size=ranks, peers=[*range(2, ranks), 0])
    wire.timeout, wire.exchange = lambda: 5, lambda op, value: None
    return Workspace(wire, memory, machine)
