"""An nn.LSTM that runs as a SequenceParallelLSTM. Its input and output are whole."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from tp_layers.dtensor import audit, moves
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.parameters import call_with, distribute, reset_as_a_whole, shard_of
from tp_layers.dtensor.shares import of_blocks, tensor_split
from tp_layers.dtensor.wrapping import replace_forward, wrap_method
from tp_layers.lstm import OPTIONS, SequenceParallelLSTM


def shard_lstm(lstm: nn.LSTM, mesh: DeviceMesh, source: int | None) -> None:
    options = {name: getattr(lstm, name) for name in OPTIONS}
    options |= {"sequence_parallel": False, "compress": layer_of(lstm).group.compress}
    twin = SequenceParallelLSTM(**options, group=mesh, device="meta")
    deals = {}
    for name, (shape, dim, blocks) in twin.shardings.items():
        assert dim is not None
        distribute(lstm, name, mesh, Shard(dim), source)
        units = of_blocks([shape[dim] // blocks] * blocks, twin.group.size, tensor_split)
        deals[name] = dim, moves.BlockAllToAll.of(units, shape[dim], twin.group)

    @audit.unwatched
    def forward(self: nn.LSTM, input: Any, hx: Any = None) -> Any:
        twin.training = self.training
        weights = [
            (twin, name, moves.dealt(shard_of(self, name), dim, deal))
            for name, (dim, deal) in deals.items()
        ]
        return call_with(weights, lambda: twin.forward(input, hx))

    replace_forward(lstm, forward)
    wrap_method(lstm, "flatten_parameters", lambda inner, self: None)  # cuDNN never sees them
    reset_as_a_whole(lstm)
