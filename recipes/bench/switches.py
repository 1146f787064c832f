"""Running one model with its communication changed, to tell where a gain comes from."""

import functools
import os

import torch
from torch import Tensor

from tp_layers.kernels.backends import Transport
from tp_layers.kernels.backends.pieces import Consumer, Producer
from tp_layers.kernels.backends.reference import ReferenceBackend
from tp_layers.kernels.backends.registry import register
from tp_layers.kernels.comm.call import Call, Op
from tp_layers.recipes.bench.timing import Variant


@functools.lru_cache(32)
def _noise(rows: int, width: int, dtype: torch.dtype, device: torch.device, use: str) -> Tensor:
    return 0.1 * torch.randn(rows, width, device=device).to(dtype)


# Comparing the calls of these two would make the ranks wait for each other once more.


class _Unfused(ReferenceBackend):
    name = "unfused"
    automatic = False
    needs_call_agreement = False


class _Silent(Transport):
    """Runs the GEMMs and skips all communication: the benchmark's lower bound."""

    name = "silent"
    automatic = False
    needs_call_agreement = False
    trusted = True  # its numbers are wrong on purpose

    def gather(self, call: Call, shard: Tensor, consume: Consumer) -> None:
        if call.by_rank or call.op == Op.ALL_GATHER:
            for rank, rows in enumerate(call.splits):
                consume(shard[:rows], sum(call.splits[:rank]))
        else:
            consume(_noise(sum(call.splits), call.width, call.dtype, self.device, "read"), 0)

    def reduce_scatter(
        self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None
    ) -> None:
        whole = _noise(sum(call.splits), call.width, call.dtype, self.device, "written")
        for rank, piece in enumerate(whole.split(list(call.splits))):
            produce(out if rank == self.wire.rank else piece, sum(call.splits[:rank]))

    def all_reduce(self, call: Call, produce: Producer, out: Tensor, bias: Tensor | None) -> None:
        produce(out, 0)


def with_setting(name: str, value: str, variant: Variant) -> Variant:
    def run() -> None:
        before = os.environ.get(name, "")
        os.environ[name] = value
        try:
            variant()
        finally:
            os.environ[name] = before

    return run


def on_backend(kind: type[Transport], variant: Variant) -> Variant:
    register(kind)
    return with_setting("TP_LAYERS_BACKEND", kind.name, variant)


def with_each_schedule(ours: Variant) -> dict[str, Variant]:
    """To show what each part of the schedule across layers adds."""
    names = {"per-op": "off", "wgrad": "wgrad", "regather": "regather", "stretch": "stretch"}
    return {name: with_setting("TP_LAYERS_SCHEDULE", part, ours) for name, part in names.items()}


def compressed(codec: str, variants: dict[str, Variant]) -> dict[str, Variant]:
    """Only `ours` is compressed, and what it was becomes the baseline `exact`."""
    exact = variants["ours"]
    return variants | {"ours": with_setting("TP_LAYERS_COMPRESS", codec, exact), "exact": exact}


def with_limits(ours: Variant) -> dict[str, Variant]:
    return {
        "ours": ours,
        "collective": on_backend(_Unfused, ours),
        "gemm": on_backend(_Silent, ours),
    }
