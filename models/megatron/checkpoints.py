"""Our modules' parameters as entries of Megatron's sharded state dicts."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from torch import Tensor

from tp_layers.kernels.runtime.group import Group
from tp_layers.sharding import Sharding


def sharded_tensor(
    sharding: Sharding,
    key: str,
    shard: Tensor,
    group: Group,
    outer_axes: tuple[tuple[int, int, int], ...],
    metadata: Mapping[str, Any] | None,
) -> Any:
    """The entry for one rank's `shard` of a parameter.

    Megatron stacks layers or experts along leading axes: `outer_axes` holds (axis, index, size).
    """
    replicas = (metadata or {}).get("dp_cp_group")
    if replicas is None:
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    dim, outer_axes = sharding.dim or 0, tuple(sorted(outer_axes))
    block = sharding.whole_shape[dim] // sharding.blocks
    first = 0 if sharding.dim is None else group.own(block).start

    def describe(key: str, data: Tensor, replica_id: Any, flattened_range: Any = None) -> list[Any]:
        if flattened_range is not None:
            raise NotImplementedError("use the optimizer's fully_reshardable checkpoint format")
        pieces = []
        for index, piece in enumerate(data.detach().tensor_split(sharding.blocks, dim)):
            offset = [0] * data.dim()
            offset[dim] = index * block + first
            pieces.append(
                ShardedTensor(
                    key=key,
                    data=piece,
                    dtype=piece.dtype,
                    local_shape=tuple(piece.shape),
                    global_shape=(*(size for _, _, size in outer_axes), *sharding.whole_shape),
                    global_offset=(*(at for _, at, _ in outer_axes), *offset),
                    axis_fragmentations=None,  # shards may be unequal
                    replica_id=replica_id,
                    prepend_axis_num=len(outer_axes),
                )
            )
        return pieces

    replica_id = (0, group.rank if sharding.dim is None else 0, replicas.rank())
    return ShardedTensorFactory(key, shard, describe, lambda got: torch.cat(got, dim), replica_id)
