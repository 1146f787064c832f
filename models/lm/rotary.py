"""Rotary positions. transformers knows each way of stretching them for a longer context."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def scaling_of(model: ModelConfig) -> dict[str, Any] | None:
    """As config.json has it."""
    if not model.rope_scaling:
        return None
    scaling: dict[str, Any] = {"rope_type": model.rope_type, "factor": model.rope_scaling}
    if model.rope_type in ("llama3", "yarn", "longrope"):
        scaling["original_max_position_embeddings"] = model.rope_positions
    usual = _LLAMA3 if model.rope_type == "llama3" else {}
    return scaling | usual | json.loads(model.rope_options or "{}")


def frequencies(model: ModelConfig, length: int = 0) -> tuple[Tensor, float]:
    """The angle that each pair of channels turns by from one position to the next, and the factor
    on queries and keys. LongRoPE has other angles for a `length` beyond the original context."""
    return _frequencies(model, model.rope_type == "longrope" and length > model.rope_positions)


@functools.lru_cache(4)
def _frequencies(model: ModelConfig, is_long: bool) -> tuple[Tensor, float]:
    if (scaling := scaling_of(model)) is None:
        pairs = torch.arange(0, model.channels, 2).float()
        return 1 / model.rope_base ** (pairs / model.channels), 1.0
    from transformers import MistralConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = MistralConfig(
        head_dim=model.channels,
        max_position_embeddings=model.positions or model.rope_positions,
        rope_parameters=scaling | {"rope_theta": model.rope_base},
    )
    length = model.rope_positions + 1 if is_long else None
    return ROPE_INIT_FUNCTIONS[model.rope_type](config, seq_len=length)


def why_invalid(model: ModelConfig) -> str | None:
    try:
        shapes = {frequencies(model, length)[0].shape for length in (0, model.rope_positions + 1)}
    except Exception as error:  # a wrong type can raise anything
        return f"transformers refuses the rotary settings: {' '.join(str(error).split())}"
    return None if shapes == {(model.channels // 2,)} else "the rotary settings do not fit a head"


def angles(model: ModelConfig, positions: Tensor, length: int) -> Tensor:
    """[batch, sequence] -> [sequence, batch, 1, channels], as Megatron applies them."""
    speeds = frequencies(model, length)[0].to(positions.device, non_blocking=True)
    turned = positions.T[..., None, None] * speeds
    return torch.cat([turned, turned], -1)
