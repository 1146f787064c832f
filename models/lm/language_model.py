"""What the trainer and the sampler need of a model, whatever its kind."""

import math
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig


class Runtime(NamedTuple):
    """The settings that change how a model runs, but not its weights or its shape."""

    dtype: torch.dtype = torch.float32
    sequence_parallel: bool = True
    recompute: str = "none"
    backend: str | None = None  # of an LSTM; a transformer's is chosen by the patch
    chunks: int | None = None
    compress: str | None = None
    balance_loss: float = 0.0  # its weight


def common_options(model: ModelConfig, runtime: Runtime) -> dict[str, Any]:
    """The arguments of Megatron's TransformerConfig that transformers and LSTMs share."""
    tp = parallel_state.get_tensor_model_parallel_world_size()
    return {
        "num_layers": model.layers,
        "hidden_size": model.width,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "sequence_parallel": runtime.sequence_parallel and tp > 1,
        "params_dtype": runtime.dtype,
        "pipeline_dtype": runtime.dtype,
        "bf16": runtime.dtype == torch.bfloat16,
        "fp16": runtime.dtype == torch.float16,
    }


def padded_vocabulary(size: int) -> int:
    """`size`, rounded up so that each rank's shard is a multiple of 8, for tensor cores."""
    unit = 8 * parallel_state.get_tensor_model_parallel_world_size()
    return math.ceil(size / unit) * unit


def token_losses(logits: Tensor, labels: Tensor, vocab_size: int) -> Tensor:
    """logits [sequence, batch, share] and labels [batch, sequence] -> [batch, sequence]"""
    share = logits.shape[-1]
    first = parallel_state.get_tensor_model_parallel_rank() * share
    if first + share > vocab_size:
        # Masks the padding. Autograd need not see this: the softmax, and so the gradient, is 0.
        logits.detach()[..., max(0, vocab_size - first) :] = -math.inf
    return tensor_parallel.vocab_parallel_cross_entropy(logits, labels.T.contiguous()).T
