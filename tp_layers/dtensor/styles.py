"""torch's ColwiseParallel and RowwiseParallel, on the fused kernels."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from tp_layers.dtensor import dense, experts, grad_scaler, linear, moves, vocabulary
from tp_layers.dtensor.layer import Layer
from tp_layers.dtensor.lstm import shard_lstm
from tp_layers.dtensor.parameters import distribute, reset_as_a_whole
from tp_layers.dtensor.shares import Shares, chunk, of_blocks
from tp_layers.dtensor.wrapping import own_forward, replace_forward
from tp_layers.groups import group_of
from tp_layers.kernels.settings import checked_codec


class _FusedStyle(ParallelStyle):
    sequence_dim: int | None
    whole_features: bool
    use_local_output: bool
    compress: str | None
    # Only a rehearsal sets these three. See `Layer`.
    shares: Shares | None = None  # of Column's output or Row's input, if not the stored ones
    is_inner = False
    is_watched = True

    def why_not(self, module: nn.Module, ranks: int) -> str | None:
        """What keeps this style from sharding `module` rightly."""
        raise NotImplementedError

    def shard(self, module: nn.Module, layer: Layer) -> None:
        raise NotImplementedError

    def compressing(self, compress: str | None) -> Self:
        """A copy with this setting, unless it has its own."""
        return self.changed(compress=self.compress or compress)

    def changed(self, **attributes: Any) -> Self:
        style = copy.copy(self)
        vars(style).update(attributes)
        return style

    def label(self, module: nn.Module) -> str:
        """Its name in a plan."""
        raise NotImplementedError

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        """What `parallelize_module` calls."""
        self.apply(module, device_mesh)
        return module

    def apply(self, module: nn.Module, device_mesh: DeviceMesh) -> Layer:
        if reason := self.why_not(module, device_mesh.size()):
            raise ValueError(f"{type(self).__name__} cannot shard {module}: {reason}")
        grad_scaler.check_all_shards()
        options = self.whole_features, self.sequence_dim, self.use_local_output
        group = group_of(device_mesh, compress=self.compress)
        layer = vars(module)["_tp_layer"] = Layer(device_mesh, group, *options)
        layer.is_inner = self.is_inner
        layer.is_watched = self.is_watched
        if dense.is_transposed(module):
            layer.is_transposed = True
            vars(module).update(in_features=module.nx, out_features=module.nf)
        self.shard(module, layer)
        return layer


class FusedColwiseParallel(_FusedStyle):
    """Shards an nn.Linear by output feature, or an nn.LSTM by hidden unit.

    input_layouts      Replicate() by default. With Shard(d), the gather overlaps the matmul
    output_layouts     Shard(-1) by default, or Replicate()
    use_local_output   False: return a DTensor
    blocks             for a fused weight, such as [gate; up]: the number of equal blocks, or their
                       sizes. The output then holds this rank's share of each
    compress           as in `coc_ops`
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        blocks: int | Sequence[int] = 1,
        compress: str | None = None,
    ) -> None:
        self.compress = checked_codec(compress)
        self.sequence_dim = _sequence_dim("input_layouts", input_layouts)
        self.whole_features = _is_whole("output_layouts", output_layouts)
        self.use_local_output, self.blocks = use_local_output, blocks
        if blocks != 1 and (self.whole_features or not use_local_output):
            raise ValueError("blocks= needs a sharded, local output")

    def block_sizes(self, module: nn.Module) -> list[int]:
        if isinstance(self.blocks, int):
            return [dense.out_features(module) // self.blocks for _ in range(self.blocks)]
        return list(self.blocks)

    def shares_of(self, module: nn.Module, ranks: int) -> Shares:
        return self.shares or of_blocks(self.block_sizes(module), ranks)

    def label(self, module: nn.Module) -> str:
        if self.whole_features:
            return "colwise_gather_output"
        if self.shares is not None:
            return "unit_colwise"
        return "colwise" if self.blocks == 1 else "packed_colwise"

    def why_not(self, module: nn.Module, ranks: int) -> str | None:
        if isinstance(module, nn.LSTM):
            if self.sequence_dim is not None or not self.use_local_output:
                return "an LSTM takes and returns whole, plain tensors"
            return _why_not_plain(module, type(module).forward is nn.LSTM.forward)
        if not dense.is_linear(module):
            return f"it is a {type(module).__name__}, and not an nn.Linear or nn.LSTM"
        sizes = self.block_sizes(module)
        if sum(sizes) != (features := dense.out_features(module)):
            return f"blocks={self.blocks} do not make up its {features} features"
        return why_not_linear(module) or _why_too_few(min(sizes), ranks)

    def shard(self, module: nn.Module, layer: Layer) -> None:
        if isinstance(module, nn.LSTM):
            return shard_lstm(module, layer.mesh, self.src_data_rank)
        shares = self.shares_of(module, layer.group.size)
        if self.blocks != 1:
            layer.blocks = tuple(length for _, length in shares[layer.group.rank])
        layer.deal = moves.BlockAllToAll.of(shares, dense.out_features(module), layer.group)
        placement = Shard(1 if layer.is_transposed else 0)
        distribute(module, "weight", layer.mesh, placement, self.src_data_rank)
        distribute(module, "bias", layer.mesh, Shard(0), self.src_data_rank)
        replace_forward(module, linear.column_forward)
        reset_as_a_whole(module)


class FusedRowwiseParallel(_FusedStyle):
    """Shards an nn.Linear by input feature, or an nn.Embedding by vocabulary.

    input_layouts      Shard(-1) by default, or Replicate(). An embedding's ids are always whole
    output_layouts     Replicate() by default, or Shard(d). The sum overlaps the matmul
    use_local_output   False: return a DTensor
    compress           as in `coc_ops`
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        compress: str | None = None,
    ) -> None:
        self.compress = checked_codec(compress)
        self.whole_features = _is_whole("input_layouts", input_layouts)
        self.sequence_dim = _sequence_dim("output_layouts", output_layouts)
        self.use_local_output = use_local_output

    def why_not(self, module: nn.Module, ranks: int) -> str | None:
        if isinstance(module, nn.Embedding):
            too_few = _why_too_few(module.num_embeddings, ranks)
            return vocabulary.why_not_by_vocabulary(module) or too_few
        if not dense.is_linear(module):
            return f"it is a {type(module).__name__}, and not an nn.Linear or nn.Embedding"
        return why_not_linear(module) or _why_too_few(dense.in_features(module), ranks)

    def shares_of(self, module: nn.Module, ranks: int) -> Shares:
        return self.shares or of_blocks([dense.in_features(module)], ranks)

    def label(self, module: nn.Module) -> str:
        if isinstance(module, nn.Embedding):
            return "embedding_rowwise"
        if self.whole_features:
            return "rowwise_split_input"
        return "rowwise" if self.shares is None else "unit_rowwise"

    def shard(self, module: nn.Module, layer: Layer) -> None:
        if isinstance(module, nn.Embedding):
            distribute(module, "weight", layer.mesh, Shard(0), self.src_data_rank)
            replace_forward(module, vocabulary.embedding_forward)
        else:
            shares = self.shares_of(module, layer.group.size)
            layer.deal = moves.BlockAllToAll.of(shares, dense.in_features(module), layer.group)
            placement = Shard(0 if layer.is_transposed else 1)
            distribute(module, "weight", layer.mesh, placement, self.src_data_rank)
            distribute(module, "bias", layer.mesh, Replicate(), self.src_data_rank)
            replace_forward(module, linear.row_forward)
        reset_as_a_whole(module)


class ExpertParallel(_FusedStyle):
    """Shards transformers' module of experts by expert."""

    sequence_dim = None
    whole_features = True
    use_local_output = True
    compress = None

    def why_not(self, module: nn.Module, ranks: int) -> str | None:
        return experts.why_not_experts(module, ranks)

    def label(self, module: nn.Module) -> str:
        return "ep_dispatch_experts"

    def shard(self, module: nn.Module, layer: Layer) -> None:
        experts.shard_experts(module, layer, self.src_data_rank)


def _sequence_dim(name: str, layout: Placement | None) -> int | None:
    if layout is None or isinstance(layout, Replicate):
        return None
    if not isinstance(layout, Shard) or layout.dim == -1:
        raise ValueError(f"{name} must be Replicate() or a Shard of the sequence, got {layout!r}")
    return layout.dim


def _is_whole(name: str, layout: Placement | None) -> bool:
    if layout is not None and layout not in (Replicate(), Shard(-1)):
        raise ValueError(f"{name} must be Replicate() or Shard(-1), got {layout!r}")
    return isinstance(layout, Replicate)


def why_not_linear(module: nn.Module) -> str | None:
    if not dense.is_linear(module):
        return f"it is a {type(module).__name__}, and not an nn.Linear"
    return _why_not_plain(module, dense.has_plain_forward(module))


def _why_not_plain(module: nn.Module, is_known: bool) -> str | None:
    """The style replaces `forward`, so whatever else the module did would be lost."""
    if not is_known or "forward" in vars(module) or own_forward(module) is not None:
        return f"this {type(module).__name__} has a forward of its own, or is sharded already"
    names = [name for name, _ in module.named_parameters()]
    if any("." in name or name.endswith(("_g", "_v", "_orig")) for name in names):
        return "its weight is computed from other parameters"
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        return "it is quantized"
    return None


def _why_too_few(total: int, ranks: int) -> str | None:
    if chunk(total, ranks - 1, ranks)[1] > 0:
        return None
    return f"a dimension of size {total} leaves nothing for the last of {ranks} ranks"
