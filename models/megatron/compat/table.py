"""Every repair that we make to Megatron."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tp_layers.models.megatron.compat import (
    attention,
    latent_attention,
    norms,
    recompute,
    torch_adam,
    wgrad,
)
from tp_layers.models.megatron.installed import has_transformer_engine, mindspeed_is_loaded


class Repair(NamedTuple):
    owner: str  # "module" or "module:Class", under megatron.core
    attribute: str
    versions: tuple[str, str | None]  # the first and last release with the bug; None: not fixed
    bug: str
    replace: Callable[[Any], Any]  # stock's value -> ours
    is_needed: Callable[[], bool] = lambda: True  # with the libraries of this process

    @property
    def name(self) -> str:
        return f"{self.owner.replace(':', '.').rpartition('.')[2]}.{self.attribute}"

    def find_owner(self) -> Any:
        module, _, cls = self.owner.partition(":")
        owner = importlib.import_module(f"megatron.core.{module}")
        return getattr(owner, cls) if cls else owner


def _without_mindspeed() -> bool:
    """MindSpeed brings its own attention, norms and Adam."""
    return not mindspeed_is_loaded()


def _without_transformer_engine() -> bool:
    return not has_transformer_engine() and not mindspeed_is_loaded()  # which fakes the package


_ATTENTION = "transformer.dot_product_attention:DotProductAttention"
_MLA = "transformer.multi_latent_attention"
_OPTIMIZER = "optimizer.distrib_optimizer:DistributedOptimizer"

REPAIRS = (
    Repair(
        "tensor_parallel.layers",
        "_grad_accum_fusion_available",
        ("0.12", None),
        "refuses gradient_accumulation_fusion without apex",
        wgrad.provide_kernel,
        wgrad.is_missing,
    ),
    Repair(
        "transformer.torch_norm:WrappedTorchNorm",
        "__new__",
        ("0.12", "0.20"),
        "refuses sequence parallelism and zero-centred gamma",
        norms.accept_all_options,
        _without_mindspeed,
    ),
    Repair(
        "ops.norm.torch_norm:WrappedTorchNorm",
        "__new__",
        ("0.21", None),
        "refuses sequence parallelism and zero-centred gamma",
        norms.accept_all_options,
        _without_mindspeed,
    ),
    Repair(
        "transformer.transformer_block",
        "LayerNormImpl",
        ("0.12", None),
        "with apex, the final norm refuses to be an RMSNorm",
        norms.choose_by_normalization,
        lambda: _without_mindspeed() and norms.final_norm_is_apex(),
    ),
    Repair(
        "tensor_parallel.random:CheckpointFunction",
        "forward",
        ("0.12", None),
        "backward never ends if the recomputed function returns a parameter",
        recompute.copy_returned_parameters,
    ),
    Repair(
        "tensor_parallel.random:CheckpointWithoutOutput",
        "__init__",
        ("0.13", "0.20"),
        "calls Transformer Engine where it is not installed",
        recompute.assume_no_fp8,
        _without_transformer_engine,
    ),
    Repair(
        _ATTENTION,
        "forward",
        ("0.12", None),
        "ignores attention_backend, and refuses packed sequences",
        attention.add_flash_and_packing,
        _without_mindspeed,
    ),
    Repair(
        _ATTENTION,
        "__init__",
        ("0.12", None),
        "refuses the head sizes that multi-latent attention passes",
        latent_attention.accept_head_sizes,
        _without_mindspeed,
    ),
    Repair(
        _MLA,
        "TELinear",
        ("0.16", "0.16"),
        "is a mock without Transformer Engine, and is handed to isinstance",
        latent_attention.empty_class,
        _without_transformer_engine,
    ),
    Repair(
        _MLA,
        "QuantizedTensor",
        ("0.20", None),
        "is None without Transformer Engine, and is handed to isinstance",
        latent_attention.empty_class,
        _without_transformer_engine,
    ),
    Repair(
        f"{_MLA}:MLASelfAttention",
        "__init__",
        ("0.12", None),
        "does not tell the gather which channels are the rotary key",
        latent_attention.mark_rotary_key,
        _without_mindspeed,
    ),
    Repair(
        _MLA,
        "gather_from_tensor_model_parallel_region",
        ("0.12", None),
        "does not sum the rotary key's gradient over the ranks",
        latent_attention.sum_rotary_key_gradient,
        _without_mindspeed,
    ),
    Repair(
        _OPTIMIZER,
        "load_state_dict",
        ("0.12", None),
        "gives all of torch's Adam's parameters one step tensor",
        torch_adam.count_steps_apart,
        torch_adam.is_used,
    ),
    Repair(
        _OPTIMIZER,
        "state_dict",
        ("0.12", None),
        "fails before torch's Adam has made a step",
        torch_adam.start_at_step_0,
        torch_adam.is_used,
    ),
    Repair(
        _OPTIMIZER,
        "_get_main_param_and_optimizer_states",
        ("0.12", None),
        "shards torch's Adam's step like a moment",
        torch_adam.get_all_but_the_step,
        torch_adam.is_used,
    ),
    Repair(
        _OPTIMIZER,
        "_set_main_param_and_optimizer_states",
        ("0.12", None),
        "expects torch's Adam's step among the shards",
        torch_adam.keep_the_step,
        torch_adam.is_used,
    ),
)
