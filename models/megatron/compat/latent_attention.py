"""Lets multi-latent attention (MLA) run on the local spec, with the right gradients."""

import functools
import inspect
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import multi_latent_attention as mla
from megatron.core.transformer.dot_product_attention import DotProductAttention
from torch import Tensor

from tp_layers.models.replacements import Replacements


def repair(replaced: Replacements) -> None:
    if "v_channels" not in inspect.signature(DotProductAttention.__init__).parameters:
        _accept_head_sizes(replaced)
    if not isinstance(getattr(mla, "TELinear", type), type):  # it is handed to isinstance
        replaced.set(mla, "TELinear", type("Absent", (), {}))
    if hasattr(mla, "gather_from_tensor_model_parallel_region"):
        _sum_the_rotary_keys_gradient(replaced)


def _accept_head_sizes(replaced: Replacements) -> None:
    stock = DotProductAttention.__init__

    def __init__(
        self: Any, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any
    ) -> None:
        stock(self, *args, **kwargs)
        if v_channels is not None:  # stock's forward reads every other size off its inputs
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    replaced.set(DotProductAttention, "__init__", __init__)


def _sum_the_rotary_keys_gradient(replaced: Replacements) -> None:
    """The last channels of the down projection are a rotary key that every rank's heads use.

    Stock gathers the projection as if each rank then held its whole gradient. For those channels a
    rank has only its own heads' part, so stock trains them on a fraction of their gradient.
    """
    stock_init = mla.MLASelfAttention.__init__
    stock_gather = mla.gather_from_tensor_model_parallel_region

    @functools.wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        down = getattr(self, "linear_kv_down_proj", None)
        if isinstance(down, tensor_parallel.ColumnParallelLinear):
            down.register_forward_hook(_mark_rotary_channels)

    def gather(shard: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        whole = stock_gather(shard, *args, **kwargs)
        if not (channels := getattr(shard, "rotary_channels", 0)):
            return whole
        latent, rotary = whole.split([whole.shape[-1] - channels, channels], -1)
        rotary = tensor_parallel.copy_to_tensor_model_parallel_region(rotary, *args, **kwargs)
        if rotary.requires_grad:  # Megatron's all-reduce leaves a strided tensor as it was
            rotary.register_hook(Tensor.contiguous)
        return torch.cat([latent, rotary], -1)

    replaced.set(mla.MLASelfAttention, "__init__", __init__)
    replaced.set(mla, "gather_from_tensor_model_parallel_region", gather)


def _mark_rotary_channels(layer: Any, inputs: Any, outputs: Any) -> None:
    outputs[0].rotary_channels = layer.config.qk_pos_emb_head_dim
