"""All that the choice of a backend rests on, and that the ranks must agree on."""

import functools

import torch

from tp_layers.kernels.backends.registry import backend_named
from tp_layers.kernels.comm import codec
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.comm.peers import encode


class Request:
    """Compared by identity, which is quick. `request_for` gives equal calls the same one."""

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        device: torch.device,
        splits: tuple[int, ...],
        width: int,
        chunks: int | None = None,
        compress: str | None = None,
        forced: str | None = None,  # a backend's name
        features: int = 0,  # tells layers apart when tuning
        details: str = "",  # what else the transfers of a long call depend on
    ) -> None:
        if compress and not codec.applies(op, dtype, width):
            compress = None
        self.call = Call(op, dtype, splits, width, chunks, compress=compress)
        self.device = device
        self.forced = forced
        self.features = features
        self.on_cpu = device.type == "cpu"
        self._details = f" for {details}" if details else ""
        kind = None if forced is None else backend_named(forced)
        needs_agreement = kind is None or kind.needs_call_agreement or op not in kind.ops
        # What CPU ranks tell each other.
        self.description = encode(str(self)) if self.on_cpu and needs_agreement else None

    def __str__(self) -> str:
        backend = self.forced or "auto"
        return f"{self.call}{self._details} on {self.device.type}, backend {backend}"


request_for = functools.lru_cache(1024)(Request)
