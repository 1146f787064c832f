"""What our modules share: parameters that are shards of a whole, and their state dicts."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from tp_layers import guards, overflow
from tp_layers.kernels import framework, torch_compat
from tp_layers.kernels.runtime.group import Group
from tp_layers.sharding import Sharding

_STATE_VERSION = 1

# The gradient helpers are given parameters, and look here for the modules that own them.
_living: "weakref.WeakSet[ShardedModule]" = weakref.WeakSet()


def without_fsdp(tensor: Tensor) -> Tensor:
    """FSDP2 cuts this rank's shard again, into a DTensor. Its ranks call this together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class ShardedModule(nn.Module):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:  # which copies pass through too
        _living.add(module := super().__new__(cls))
        guards.watch_for_ddp(ShardedModule)
        overflow.share_between_ranks(_groups_of)
        return module

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group
        self.shardings: dict[str, Sharding] = {}

    def _add_parameter(
        self, name: str, sharding: Sharding, device: Any, dtype: torch.dtype | None
    ) -> None:
        self.shardings[name] = sharding
        shape = sharding.shard(torch.empty(sharding.whole_shape, device="meta"), self.group).shape
        self.register_parameter(name, nn.Parameter(torch.empty(shape, device=device, dtype=dtype)))

    @torch.no_grad()
    def _initialize(self, name: str, method: Callable[[Tensor], object]) -> None:
        """Draws the whole parameter on the CPU, so that one seed gives one model at any TP size."""
        parameter, sharding = self.get_parameter(name), self.shardings[name]
        if not parameter.is_meta:
            whole = torch.empty(sharding.whole_shape, dtype=parameter.dtype, device="cpu")
            method(whole)
            parameter.copy_(sharding.shard(whole, self.group))

    def _copy_from(self, whole: nn.Module, device: Any) -> Self:
        """Fills a module that was built on the meta device, which draws no random numbers."""
        for name, sharding in self.shardings.items():
            source = getattr(whole, name)
            shard = sharding.shard(source.detach(), self.group)
            shard = shard.to(device or source.device, self.get_parameter(name).dtype, copy=True)
            setattr(self, name, nn.Parameter(shard, source.requires_grad))
        return self.train(whole.training)

    def _copy_to(self, whole: nn.Module) -> None:
        for name, sharding in self.shardings.items():
            shard = getattr(self, name)
            gathered = sharding.gather(without_fsdp(shard.detach()), self.group)
            setattr(whole, name, nn.Parameter(gathered, shard.requires_grad))
        whole.train(self.training)

    def _mark(self, *names: str) -> None:
        """Megatron's attributes. `sequence_parallel` stays unset, or it would sum twice."""
        for name in names:
            if (parameter := torch_compat.parameters(self).get(name)) is not None:
                dim, blocks = self.shardings[name][1:]
                vars(parameter).update(
                    tensor_model_parallel=dim is not None,
                    partition_dim=-1 if dim is None else dim,
                    partition_stride=blocks,
                    allreduce=True,
                    grad_is_complete=True,
                )

    # Conversions, copies and `assign=True` make new parameters, which lack the attributes.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in self.shardings:
            self._mark(name)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._mark(*self.shardings)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark(*self.shardings)

    def get_extra_state(self) -> Tensor:
        state = torch.tensor([_STATE_VERSION, self.group.rank, self.group.size], device="cpu")
        return state if self.group.size == 1 else state.as_subclass(guards.RankState)

    def set_extra_state(self, state: Tensor) -> None:
        """Checked in `_load_from_state_dict`, before any parameter is overwritten."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Takes this rank's own shards, or the whole parameters of torch's module."""
        key = f"{prefix}_extra_state"
        if state_dict.get(key) is not None:
            self._check_origin(prefix, *state_dict[key].tolist())
        else:
            state_dict[key] = None
            for name, sharding in self.shardings.items():
                value = state_dict.get(prefix + name)
                if value is not None and value.shape == sharding.whole_shape:
                    state_dict[prefix + name] = sharding.shard(value, self.group)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._mark(*self.shardings)

    def _check_origin(self, prefix: str, version: int, *origin: int) -> None:
        what = prefix.rstrip(".") or type(self).__name__
        if version > _STATE_VERSION:
            raise RuntimeError(f"{what} was saved by a newer tp-layers (format {version})")
        if origin != (self.group.rank, self.group.size):
            raise RuntimeError(
                f"{what}: this state dict holds the shards of rank {origin[0]:g} of {origin[1]:g}, "
                f"but this is rank {self.group.rank} of {self.group.size}"
            )

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """For Megatron's distributed checkpoints, where parameters lie as in torch's module."""
        return {
            prefix + name: framework.checkpoint_entry(
                sharding, prefix + name, getattr(self, name), self.group, sharded_offsets, metadata
            )
            for name, sharding in self.shardings.items()
        }


def owners_of(parameters: list[Tensor]) -> dict[int, tuple[ShardedModule, str]]:
    """By its id, the module and the name of each of those parameters that is ours."""
    wanted = set(map(id, parameters))
    return {
        id(parameter): (module, name)
        for module in list(_living)
        for name in vars(module).get("shardings", ())
        for parameter in _sources(module, name)
        if id(parameter) in wanted
    }


def _sources(module: ShardedModule, name: str) -> Iterator[Tensor]:
    """The parameter, or those that torch's parametrizations and pruning compute it from."""
    for suffix in ("", "_g", "_v", "_orig"):
        if (parameter := torch_compat.parameters(module).get(name + suffix)) is not None:
            yield parameter
    parametrizations = torch_compat.children(module).get("parametrizations")
    if parametrizations is not None and (
        originals := torch_compat.children(parametrizations).get(name)
    ):
        yield from originals.parameters(recurse=False)


def _groups_of(parameters: list[Tensor]) -> dict[Group, torch.device]:
    """Those that shard any of the parameters, in an order that all ranks share."""
    owners = owners_of(parameters)
    groups = {owners[id(p)][0].group: p.device for p in parameters if id(p) in owners}
    return {group: device for group, device in groups.items() if group.size > 1}
