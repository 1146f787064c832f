"""Tensor-parallel layers whose communication hides behind computation."""

from typing import TYPE_CHECKING

from tp_layers.kernels.lazy import lazy_names
from tp_layers.models.megatron import framework as _megatron

if TYPE_CHECKING:
    from tp_layers.collectives import gather_sequence, split_sequence
    from tp_layers.dtensor.analysis import analyse
    from tp_layers.dtensor.api import parallelize
    from tp_layers.dtensor.styles import FusedColwiseParallel, FusedRowwiseParallel
    from tp_layers.functional import column_parallel_linear, row_parallel_linear
    from tp_layers.gradients import clip_grad_norm_, sum_replicated_grads
    from tp_layers.kernels import stats
    from tp_layers.kernels.tracks import timeline
    from tp_layers.linear import ColumnParallelLinear, RowParallelLinear
    from tp_layers.lstm import SequenceParallelLSTM

__all__ = [
    "ColumnParallelLinear",
    "FusedColwiseParallel",
    "FusedRowwiseParallel",
    "RowParallelLinear",
    "SequenceParallelLSTM",
    "analyse",
    "clip_grad_norm_",
    "column_parallel_linear",
    "gather_sequence",
    "parallelize",
    "row_parallel_linear",
    "split_sequence",
    "stats",
    "sum_replicated_grads",
    "timeline",
]

__getattr__ = lazy_names(
    __name__,
    {
        "collectives": ("gather_sequence", "split_sequence"),
        "dtensor.analysis": ("analyse",),
        "dtensor.api": ("parallelize",),
        "dtensor.styles": ("FusedColwiseParallel", "FusedRowwiseParallel"),
        "functional": ("column_parallel_linear", "row_parallel_linear"),
        "gradients": ("clip_grad_norm_", "sum_replicated_grads"),
        "kernels": ("stats",),
        "kernels.tracks": ("timeline",),
        "linear": ("ColumnParallelLinear", "RowParallelLinear"),
        "lstm": ("SequenceParallelLSTM",),
    },
)

# This file is the root of all four folders, and the one place that joins them: `group=None` must
# mean Megatron's tensor-parallel group even in a program that imports nothing but the kernels.
_megatron.register()
