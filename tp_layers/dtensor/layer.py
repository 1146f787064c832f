"""What a sharded module knows about its place in the model."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_layers.dtensor import randomness
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.moves import BlockAllToAll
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
    deal: BlockAllToAll | None = None  # also for heads that the stored shards would cut
    is_transposed: bool = False  # its weight is [in, out]
    is_inner: bool = False  # a Column that follows another, which sums its input's gradient
    is_watched: bool = True  # False: a rehearsal has proved what the audit could not follow

    # Only `parallelize` sets the rest.
    name: str = ""
    calls: Calls | None = None
    region: Region | None = None
    unit: str | None = None  # the attention or MLP between whose Columns and Rows it stands
    projection: str = ""  # its name among the Columns that share an input
    takes_tokens: bool = False  # a Column that the region's shards reach as they are

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the wrappers that refer to it are

    @property
    def leading(self) -> tuple[int, ...] | None:
        """(batch, sequence) while the region's tokens are sharded."""
        return None if self.region is None else self.region.leading

    @property
    def route(self) -> Any:
        """That of the one list of blocks whose module is running."""
        call = None if self.calls is None else self.calls.current
        routes = [] if call is None else list(call.routes.values())
        return routes[0] if len(routes) == 1 else None

    @property
    def is_gathered(self) -> bool:
        """Whether the running call has all features between its unit's Columns and Rows."""
        return self.calls is not None and self.calls.is_gathered(self.unit)

    @property
    def has_all_features(self) -> bool:
        """In Column's output or Row's input, in the running call."""
        call = None if self.calls is None else self.calls.current
        if call is not None and call.sharded_head is self:
            return False
        return self.whole_features or self.is_gathered

    def seed_for(self, sharded: bool, module: nn.Module, x: Tensor) -> None:
        if self.calls is not None and self.calls.seeds_dropout and module.training:
            randomness.use_seed(sharded, self.group.rank, x.device)


def layer_of(module: nn.Module) -> Layer:
    return module._tp_layer  # type: ignore[return-value]
