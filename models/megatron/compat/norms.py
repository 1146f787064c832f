"""Lets the local spec use torch's norms with sequence parallelism, and with zero-centred gamma.

Megatron refuses the first because the gradients would not be summed over the ranks. Flagging the
parameters is all that `finalize_model_grads` needs to do so.
"""

import copy
import functools
from typing import Any

from megatron.core.transformer import transformer_block
from torch import Tensor, nn
from torch.nn import functional

try:
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
except ImportError:  # before 0.21
    from megatron.core.transformer.torch_norm import WrappedTorchNorm


class ZeroCenteredLayerNorm(nn.LayerNorm):
    """Scales by 1 + weight, so that weight decay pulls the scale towards 1."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, 1 + self.weight, self.bias, self.eps)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """Scales by 1 + weight."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


_ZERO_CENTERED = {nn.LayerNorm: ZeroCenteredLayerNorm, nn.RMSNorm: ZeroCenteredRMSNorm}


def final_norm_is_apex() -> bool:
    return getattr(transformer_block, "LayerNormImpl", type).__name__ == "FusedLayerNorm"


def choose_by_normalization(apex_norm: Any) -> type:
    class Norm:  # not a function: Megatron's build_module would return that uncalled
        def __new__(cls, config: Any, **options: Any) -> Any:
            if config.normalization == "LayerNorm":
                return apex_norm(config, **options)
            return WrappedTorchNorm(config, **options)

    return Norm


def accept_all_options(stock: Any) -> Any:
    return staticmethod(functools.partial(_build, stock))


def _build(stock: Any, cls: type, config: Any, *args: Any, **kwargs: Any) -> nn.Module:
    plain = copy.copy(config)
    plain.sequence_parallel = plain.layernorm_zero_centered_gamma = False
    plain.persist_layer_norm = False  # on by default, and only a choice between apex's kernels
    norm = stock(cls, plain, *args, **kwargs)
    if config.layernorm_zero_centered_gamma:
        norm = _ZERO_CENTERED[type(norm)](norm.normalized_shape, norm.eps)
    if config.sequence_parallel:
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
    return norm
