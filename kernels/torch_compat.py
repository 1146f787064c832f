"""Every private name of torch's that we use, so that a new release is checked in one place.

Functions, classes and modules are in NAMES. `torch_compat.is_alias_of` looks one up at its first
use, so nothing heavy is imported here, and a name that torch has dropped breaks only what needs it.
Private attributes and methods each have a function below.
"""

import pkgutil
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])

NAMES = {
    # The dispatcher and autograd.
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "SetExcludeDispatchKeyGuard": "torch._C:_SetExcludeDispatchKeyGuard",
    "AUTOGRAD_KEY": "torch._C:DispatchKey.AutogradFunctionality",
    "disabled_torch_function": "torch._C:_disabled_torch_function_impl",
    "active_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "without_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "profiler_enabled": "torch.autograd:_profiler_enabled",
    "autograd_engine": "torch.autograd:Variable._execution_engine",
    "graph_task_id": "torch._C:_current_graph_task_id",
    "will_execute": "torch._C:_will_engine_execute_node",
    "saved_tensors_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "functorch_level": "torch._C._functorch:maybe_current_level",
    "is_functorch_wrapped": "torch._C._functorch:is_functorch_wrapped_tensor",
    "is_alias_of": "torch._C:_is_alias_of",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "return_and_correct_aliasing": "torch.utils._python_dispatch:return_and_correct_aliasing",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    # The compiler, and the dispatch modes of selective activation checkpointing.
    "check": "torch:_check",
    "ORDERED_EFFECT": "torch._library.effects:EffectType.ORDERED",
    "register_effect": "torch.library:Library._register_effectful_op",
    "SavingMode": "torch.utils.checkpoint:_CachingTorchDispatchMode",
    "ReplayingMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
    # Kernels.
    "foreach_copy_": "torch:_foreach_copy_",
    "cudnn_rnn_flatten_weight": "torch:_cudnn_rnn_flatten_weight",
    "fused_lstm_cell": "torch:ops.aten._thnn_fused_lstm_cell",
    "fused_lstm_cell_backward": "torch:ops.aten._thnn_fused_lstm_cell_backward_impl",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise",
    "onednn_pack_weight": "torch:ops.mkldnn._reorder_linear_weight",
    "unscale_op": "torch:ops.aten._amp_foreach_non_finite_check_and_unscale_.default",
    "local_scalar_op": "torch:ops.aten._local_scalar_dense",
    # Distributed.
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "resolve_process_group": "torch.distributed.distributed_c10d:_resolve_process_group",
    "dtensor_handlers": "torch.distributed.tensor:DTensor._op_dispatcher._custom_op_handlers",
    "c10d": "torch._C:_distributed_c10d",
    "CUDA_DEVICE_TYPE": "torch._C:_autograd.DeviceType.CUDA",
    "symmetric_memory": "torch.distributed._symmetric_memory",  # defines torch.ops.symm_mem
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _resolved(name)


def _resolved(name: str) -> Any:
    if name not in globals():
        try:
            globals()[name] = pkgutil.resolve_name(NAMES[name])
        except (ImportError, AttributeError) as error:
            raise AttributeError(
                f"tp-layers needs {dotted(name)}, which torch {torch.__version__} lacks"
            ) from error
    return globals()[name]


def optional(name: str, instead: Any = None) -> Any:
    """For code that can do without it."""
    try:
        return _resolved(name)
    except AttributeError:
        return instead


def dotted(name: str) -> str:
    """What torch calls it."""
    return NAMES[name].replace(":", ".")


# Tensors and autograd.


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def version(tensor: Tensor) -> int:
    """Counts the writes in place, except to inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_grad_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def sequence_nr(node: Any) -> int:
    """Of the nodes that are ready, autograd runs the one with the highest first."""
    return node._sequence_nr()


def set_sequence_nr(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def in_backward() -> bool:
    return _resolved("graph_task_id")() != -1


def has_saved_tensors_hooks() -> bool:
    """As inside torch's activation checkpointing and offloading."""
    return _resolved("saved_tensors_hooks")(False) is not None


def in_forward_mode_ad() -> bool:
    """True, too, if torch no longer tells."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def wrap_unscale(wrap: Callable[[Any], Any]) -> None:
    """Replaces the method by which GradScaler unscales one optimizer's gradients."""
    scaler: Any = torch.amp.GradScaler
    scaler._unscale_grads_ = wrap(scaler._unscale_grads_)


def wrap_clipping(wrap_norm: Callable[[Any], Any], wrap_scaling: Callable[[Any], Any]) -> None:
    """Replaces the two halves of `clip_grad_norm_`, which reaches whoever has imported it."""
    module: Any = nn.utils.clip_grad
    module._get_total_norm = wrap_norm(module._get_total_norm)
    module._clip_grads_with_norm_ = wrap_scaling(module._clip_grads_with_norm_)


# Modules. These dicts are the module's own: they may hold None, and one value under two names.

CALL_METHOD = "_call_impl"  # the body of nn.Module.__call__
LSTM_WEIGHTS_METHOD = "_update_flat_weights"


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def call_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Forward pre-hooks, forward hooks, backward pre-hooks and backward hooks."""
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def global_call_hooks() -> tuple[dict[int, Any], ...]:
    """As `call_hooks`, for all modules."""
    return (
        nn.modules.module._global_forward_pre_hooks,
        nn.modules.module._global_forward_hooks,
        nn.modules.module._global_backward_pre_hooks,
        nn.modules.module._global_backward_hooks,
    )


def has_state_dict_hooks(module: nn.Module) -> bool:
    saving = module._state_dict_pre_hooks or module._state_dict_hooks
    return bool(saving or module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def lstm_weight_names(lstm: nn.LSTM) -> list[str]:
    return list(lstm._flat_weights_names)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def forget_compiled(module: nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == CALL_METHOD


# The compiler.


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def trust_side_effects() -> Callable[..., Any]:
    """While compiling: `trusted(function, *args)` may change objects even inside a checkpoint."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer


# Process groups, symmetric memory and DTensors.


def device_types(group: Any) -> list[str]:
    """Those that the process group has a backend for."""
    return [device.type for device in group._device_types]


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(group: Any, device: torch.device) -> timedelta:
    try:
        return backend_of(group, device).options._timeout
    except (AttributeError, RuntimeError):  # not every backend has it
        return torch.distributed.default_pg_timeout


def symmetric_allocator() -> Any:
    return _resolved("symmetric_memory")._SymmetricMemory


def symmetric_workspaces() -> dict[str, Tensor | None]:
    """Of torch's fused ops, by the name of their group."""
    return _resolved("symmetric_memory")._group_name_to_workspace_tensor


def nvlink_matrix() -> list[list[int]]:
    """The number of links between each two GPUs."""
    return (
        _resolved("c10d")._detect_dma_connectivity(_resolved("CUDA_DEVICE_TYPE"), "nvlink").matrix
    )


def rank_of(mesh: Any) -> int:
    """The rank that built it, even after it was pickled."""
    return mesh._rank


def local_tensor(dtensor: Any) -> Tensor:
    """The shard itself, where `to_local` gives a view through autograd."""
    return dtensor._local_tensor


def set_local_tensor(dtensor: Any, shard: Tensor, layout: Any) -> None:
    """Gives it another shard, with the placements and shape of the DTensor `layout`."""
    dtensor._local_tensor = shard
    dtensor._spec = layout._spec


def wrap_local_tensor(shard: Tensor, layout: Any) -> Any:
    """`DTensor.from_local` with the placements and shape of `layout`, without autograd."""
    return type(layout)(shard, layout._spec, requires_grad=False)
