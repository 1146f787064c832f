"""Every known backend, in order of preference."""

import functools
from importlib.metadata import entry_points

from tp_layers.kernels.backends.base import Backend
from tp_layers.kernels.backends.peer import PeerBackend
from tp_layers.kernels.backends.pipeline.backend import PipelineBackend
from tp_layers.kernels.backends.plain import PlainBackend
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.shm.backend import SharedMemoryBackend
from tp_layers.kernels.backends.triton.backend import TritonBackend
from tp_layers.kernels.backends.vendor.cuda import CudaBackend
from tp_layers.kernels.backends.vendor.npu import NpuBackend
from tp_layers.kernels.errors import warn_once

_BUILT_IN: list[type[Backend]] = [
    NpuBackend,
    CudaBackend,
    PeerBackend,
    SharedMemoryBackend,
    PipelineBackend,
    PlainBackend,
    ReferenceBackend,
    TritonBackend,
]
STOCK: type[Backend] = PlainBackend  # needs no setting up, and a timing must beat it
ORACLE: type[Backend] = ReferenceBackend  # also serves groups of one rank


@functools.cache
def backends() -> dict[str, type[Backend]]:
    """Those installed under the entry point `tp_layers.backends` come first."""
    found: list[type[Backend]] = []
    for entry in sorted(entry_points(group="tp_layers.backends"), key=lambda entry: entry.name):
        try:
            found.append(entry.load())
        except Exception as error:  # someone else's package must not stop the job
            warn_once(f"cannot load the backend {entry.name} ({error!r})")
    return {backend.name: backend for backend in found + _BUILT_IN}


def backend_named(name: str) -> type[Backend]:
    if name not in backends():
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(backends())}")
    return backends()[name]


def register(kind: type[Backend]) -> None:
    """Adds a backend to this process, last in the order."""
    backends().setdefault(kind.name, kind)
