"""Tensor-parallel layers whose communication hides behind computation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tp_layers.collectives import gather_sequence, split_sequence
    from tp_layers.functional import column_parallel_linear, row_parallel_linear
    from tp_layers.gradients import clip_grad_norm_, sum_replicated_grads
    from tp_layers.kernels import stats
    from tp_layers.linear import ColumnParallelLinear, RowParallelLinear
    from tp_layers.lstm import SequenceParallelLSTM

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "SequenceParallelLSTM",
    "clip_grad_norm_",
    "column_parallel_linear",
    "gather_sequence",
    "row_parallel_linear",
    "split_sequence",
    "stats",
    "sum_replicated_grads",
]

_HOMES = ("kernels", "collectives", "functional", "gradients", "linear", "lstm")


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `tp-layers --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for home in _HOMES:
        names = vars(importlib.import_module(f"{__name__}.{home}"))
        globals().update({key: names[key] for key in __all__ if key in names})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
