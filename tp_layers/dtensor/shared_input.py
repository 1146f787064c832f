"""One gather and one reduce-scatter for the projections of one input: q, k and v; gate and up.

Their parent, an attention or an MLP, runs them all as one matmul before its own code starts. The
results ride on the tensor that the code is given, and each projection picks up its own.

With sharded tokens that tensor is a stand-in without memory. The parent reads the whole shape from
it, while the gather stays fused with the matmul.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tp_layers.dtensor import audit
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.linear import project
from tp_layers.dtensor.wrapping import wrap_input
from tp_layers.kernels import torch_compat


class SharedInput:
    def __init__(self, source: Tensor, leading: tuple[int, ...] | None) -> None:
        self.source, self.leading = source, leading  # as `project` takes them
        self.outputs: dict[str, Tensor] = {}
        self.version = None if leading is not None else _version(source)

    def projection(self, module: nn.Linear, carrier: Tensor) -> Tensor:
        output = self.outputs.pop(layer_of(module).projection, None)
        if self.leading is not None:
            return project([module], self.source, self.leading)[0] if output is None else output
        if output is None or self.version != _version(carrier):  # changed in place since
            return project([module], carrier, None)[0]
        return output

    def carrier(self) -> Tensor:
        """What the parent's own code is given."""
        x = self.source
        if self.leading is None:
            return self.carried_by(x.view_as(x))
        stand_in = x.new_full((), torch.nan).expand(*self.leading, x.shape[-1])
        return self.carried_by(audit.mark(stand_in, Kind.STAND_IN))

    def carried_by(self, tensor: Tensor) -> Tensor:
        tensor.shared_input = self  # type: ignore[attr-defined]
        return tensor


def _version(x: Tensor) -> int:
    return 0 if torch.compiler.is_compiling() else torch_compat.version(x)


def share_input(parent: nn.Module, columns: list[str]) -> None:
    for name in columns:
        column = getattr(parent, name)
        layer = layer_of(getattr(column, "base_layer", column))
        layer.projection = name  # not the full name, so that all blocks compile to one graph

    @audit.unwatched
    def prepare(parent: nn.Module, x: Tensor) -> Tensor:
        leading = layer.leading
        if layer.is_gathered or getattr(x, "shared_input", None) is not None:
            return x  # a hook may change a projection's input or its weight
        if leading is None and not (torch.is_grad_enabled() and x.requires_grad):
            return x  # no collective to share
        children = [getattr(parent, name) for name in columns]
        # peft may change a merged weight on its way into the layer.
        linears = [getattr(c, "base_layer", c) for c in children if not getattr(c, "merged", False)]
        linears = [m for m in linears if m.in_features == x.shape[-1] and not layer_of(m).blocks]
        shared = SharedInput(x, leading)
        if len(linears) > 1:
            for linear, output in zip(linears, project(linears, x, leading), strict=True):
                shared.outputs[layer_of(linear).projection] = output
        return shared.carrier()

    def forward(call: Callable[[Tensor], Any], parent: nn.Module, x: Tensor) -> Any:
        return call(prepare(parent, x))

    wrap_input(parent, forward)
