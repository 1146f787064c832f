"""Errors for what would silently go wrong because shards look like whole tensors."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tp_layers.collectives import gather_rows
from tp_layers.groups import members
from tp_layers.kernels import settings, torch_compat
from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.runtime.group import Group


class RankState(Tensor):
    """A state dict's `[format, rank, W]`, which stops torch.distributed.checkpoint from saving it.

    That library takes plain tensors for replicas, and would keep one rank's shards. Any other way
    of saving stores an ordinary tensor.
    """

    __torch_function__ = torch_compat.optional("disabled_torch_function", Tensor.__torch_function__)

    def __create_write_items__(self, key: str, _: object) -> None:
        raise RuntimeError(
            f"{key}: torch.distributed.checkpoint would keep one rank's shards of this layer. "
            "Save each rank's state dict with torch.save, save the whole layer from to_linear() "
            "or to_lstm(), or shard the model with tp_layers.parallelize"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:  # how `async_save` makes its copy
        return super().new_empty(*args, **kwargs).as_subclass(RankState)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankState":
        return self.clone().as_subclass(RankState)


@functools.cache
def watch_for_ddp(sharded: type[Any]) -> None:
    """DistributedDataParallel adopts its module before it broadcasts the first rank's weights."""

    def check(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
        if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
            return
        replicas = set(dist.get_process_group_ranks(ddp.process_group))
        for prefix, module in model.named_modules():
            if isinstance(module, sharded) and len(replicas & members(module.group)) > 1:
                names = {name for name, _ in module.named_parameters(prefix)}
                if not names <= ddp.parameters_to_ignore:
                    raise ValueError(
                        f"DistributedDataParallel would overwrite the shards of "
                        f"{prefix or type(module).__name__}, since its group holds that layer's "
                        "other ranks. Pass the data-parallel ranks as process_group="
                    )

    nn.modules.module.register_module_module_registration_hook(check)


def check_is_shard(input: Tensor, group: Group) -> None:
    """Under TP_LAYERS_CHECK=1, for [sequence share, ...]: shards differ, and copies do not."""
    if torch.compiler.is_compiling() or group.size == 1 or not settings.check():
        return
    if type(input) not in (Tensor, nn.Parameter) or input.is_meta or is_capturing(input.device):
        return
    values = input.detach().flatten().float()
    weights = torch.arange(len(values), device=input.device).remainder(251)
    # A constant input, such as all ones, has equal shards too.
    varies = values.new_tensor(input.dim() > 0 and bool((input != input[:1]).any()))
    summary = torch.stack([varies, values.sum(), (values * weights).sum()])
    summaries = gather_rows(summary[None], group, group.size)
    if summaries[0, 0] and (summaries == summaries[0]).all():
        raise ValueError(
            "every rank passed the same sequence to a sequence-parallel layer, which takes each "
            "rank's share. Use split_sequence, or build it with sequence_parallel=False"
        )
