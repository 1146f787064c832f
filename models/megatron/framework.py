"""Gives the kernels and layers Megatron's default group, checkpoint entries and order of buckets.

Importing this does not import Megatron.
"""

import sys
from typing import Any

from tp_layers.kernels import framework


def _tensor_parallel_group() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state and state.get_tensor_model_parallel_group(check_initialized=False)


def _checkpoint_entry(*arguments: Any) -> Any:
    from tp_layers.models.megatron.checkpoints import sharded_tensor

    return sharded_tensor(*arguments)


def _order_buckets() -> None:
    if "megatron.core.distributed" in sys.modules:
        from tp_layers.models.megatron import bucket_order

        bucket_order.install()


def register() -> None:
    framework.default_group = _tensor_parallel_group
    framework.on_new_group = _order_buckets
    framework.checkpoint_entry = _checkpoint_entry
