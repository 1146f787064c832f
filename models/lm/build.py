"""Building a language model on this rank."""

import torch

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.language_model import Runtime
from tp_layers.models.lm.recurrent import RecurrentModel
from tp_layers.models.lm.stored import Source
from tp_layers.models.lm.transformer import Transformer
from tp_layers.models.lm.weights import load_weights, random_weights
from tp_layers.models.megatron.compat import repairs

LanguageModel = Transformer | RecurrentModel


def build_model(
    config: ModelConfig, runtime: Runtime, device: torch.device, weights: Source | int | None
) -> LanguageModel:
    """`weights` is where they come from, or a seed, or None if the caller will set them."""
    repairs.install("recipes")  # stock's layers need them too
    model = (RecurrentModel if config.kind == "lstm" else Transformer)(config, runtime)
    model.to(device, runtime.dtype)
    if isinstance(weights, int):
        weights = random_weights(model, weights)
    if weights is not None:
        load_weights(model, weights)
    return model
