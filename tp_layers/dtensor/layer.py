"""What a sharded module knows about its place in the model."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.dtensor import randomness
from tp_layers.dtensor.moves import Deal
from tp_layers.dtensor.sequence import Region
from tp_layers.kernels.runtime.group import Group


@dataclass(eq=False)
class Layer:
    mesh: DeviceMesh
    group: Group
    # Column's output or Row's input has all features.
    whole_features: bool = False
    # The dimension by which Column's input or Row's output is sharded, as the style gives it.
    sequence_dim: int | None = None
    use_local_output: bool = True
    # For a fused Column: the width of this rank's share of each block, and how it gets them.
    blocks: tuple[int, ...] = ()
    deal: Deal | None = None

    # Only `parallelize` sets the rest.
    name: str = ""
    region: Region | None = None
    takes_tokens: bool = False  # a Column that the region's shards reach as they are
    seeds_dropout: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the wrappers that refer to it are

    @property
    def leading(self) -> tuple[int, ...] | None:
        """(batch, sequence) while the region's tokens are sharded."""
        return None if self.region is None else self.region.leading

    def seed_for(self, sharded: bool, module: nn.Module, x: Tensor) -> None:
        if self.seeds_dropout and module.training:
            randomness.use_seed(sharded, self.group.rank, x.device)


def layer_of(module: nn.Module) -> Layer:
    return module._tp_layer  # type: ignore[return-value]
