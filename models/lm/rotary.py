"""Rotary positions, stretched for contexts longer than those a model was first trained on.

A pair of channels that turned only a few times within the original context is slowed by the
scaling factor. One that turned many times keeps its speed, and those between are blended.
"""

import math

import torch
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig

# The turns at which the blend begins and ends.
LLAMA3_TURNS = (1.0, 4.0)
YARN_TURNS = (1.0, 32.0)


def frequencies(model: ModelConfig) -> Tensor:
    """[channels / 2]: the angle that each pair turns by from one position to the next."""
    plain = 1 / model.rope_base ** (torch.arange(0, model.channels, 2).float() / model.channels)
    if not model.rope_scaling:
        return plain
    kept = _share_kept(model, plain).clamp(0, 1)
    return torch.lerp(plain / model.rope_scaling, plain, kept)


def attention_scale(model: ModelConfig) -> float:
    """Of the scores. YaRN sharpens them, since a longer context spreads attention thinner."""
    is_sharpened = model.rope_type == "yarn" and model.rope_scaling > 1
    gain = 1 + 0.1 * math.log(model.rope_scaling) if is_sharpened else 1
    return gain**2 / math.sqrt(model.channels)


def _share_kept(model: ModelConfig, plain: Tensor) -> Tensor:
    if model.rope_type == "linear":
        return torch.zeros_like(plain)
    turns = model.rope_positions / math.tau  # of the first pair, which is the fastest
    if model.rope_type == "llama3":
        few, many = LLAMA3_TURNS
        return (plain * turns - few) / (many - few)
    # YaRN blends by the pair's number rather than by its turns.
    slow, fast = (model.channels / 2 * math.log(turns / t, model.rope_base) for t in YARN_TURNS)
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), model.channels - 1)
    return 1 - (torch.arange(len(plain)) - first) / (last - first or 1e-3)
