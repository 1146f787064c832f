"""Megatron's process groups and random state, for a command's ranks."""

import torch

from tp_layers.models.device import prepare_megatron


def start_megatron(device: torch.device, tp: int, pp: int = 1, seed: int = 0) -> None:
    """Modules that import Megatron are imported only after this."""
    prepare_megatron(device.type)
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tp, pp)
    # Dropout differs between stages and data-parallel copies; Megatron offsets the TP ranks.
    stage, copy = (
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_data_parallel_rank(),
    )
    seed += 10_000 * (1 + stage + pp * copy)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
