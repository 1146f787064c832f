"""Lets multi-latent attention (MLA) run on the local spec, with the right gradients.

The last channels of the down projection are a rotary key that every rank's heads use. Stock
gathers the projection as if each rank then held its whole gradient. For those channels a rank has
only its own heads' part, so stock trains them on a fraction of their gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor


def empty_class(stock: Any) -> type:
    return type("Absent", (), {})


def accept_head_sizes(stock: Callable[..., None]) -> Callable[..., None]:
    def __init__(
        self: Any, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any
    ) -> None:
        stock(self, *args, **kwargs)
        if v_channels is not None:  # stock's forward reads every other size off its inputs
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    return __init__


def mark_rotary_key(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        down = getattr(self, "linear_kv_down_proj", None)
        if isinstance(down, tensor_parallel.ColumnParallelLinear):
            down.register_forward_hook(_mark_rotary_channels)

    return __init__


def _mark_rotary_channels(layer: Any, inputs: Any, outputs: Any) -> None:
    outputs[0].rotary_channels = layer.config.qk_pos_emb_head_dim


def sum_rotary_key_gradient(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def gather(shard: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        channels = getattr(shard, "rotary_channels", 0)
        if not channels:
            return stock(shard, *args, **kwargs)
        # Unmarked, since `stock` may be another library's wrapper of this very repair.
        whole = stock(shard.view_as(shard), *args, **kwargs)
        latent, rotary = whole.split([whole.shape[-1] - channels, channels], -1)
        rotary = tensor_parallel.copy_to_tensor_model_parallel_region(rotary, *args, **kwargs)
        if rotary.requires_grad:  # Megatron's all-reduce leaves a strided tensor as it was
            rotary.register_hook(Tensor.contiguous)
        return torch.cat([latent, rotary], -1)

    return gather
