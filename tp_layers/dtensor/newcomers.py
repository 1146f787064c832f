"""Sharding the modules and parameters that were put into a model after `parallelize`.

`set_output_embeddings`, `tie_weights` or an assignment bring in whole tensors. They are found at
the model's next call, and an optimizer that was built in between follows them (`successors.py`).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from tp_layers.dtensor import readers, replicas
from tp_layers.dtensor.audit import refusal
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.parameters import distribute, layouts_of
from tp_layers.dtensor.plan import NAMED, Style, Styles, parent_of
from tp_layers.dtensor.styles import FusedColwiseParallel
from tp_layers.dtensor.successors import current
from tp_layers.dtensor.survey import Place, is_newcomer, place_inside, place_of, set_place
from tp_layers.kernels import torch_compat
from tp_layers.kernels.errors import warn_once
from tp_layers.module import ShardedModule


class Newcomers:
    def __init__(
        self,
        model: nn.Module,
        styles: Styles,
        mesh: DeviceMesh,
        calls: Calls,
        shard_adapters: Callable[[nn.Module, str], None],
    ) -> None:
        # Layers that take and give whole tensors, such as the head. Their successors are sharded.
        self.styles = {
            name: style for name, style in styles.items() if _stands_alone(model, name, style)
        }
        self.mesh = mesh
        self.calls = calls
        self.shard_adapters = shard_adapters

    @torch.compiler.disable(reason="the model has new parameters; call it once before compiling it")
    def adopt(self, model: nn.Module, prefix: str) -> None:
        """All ranks call this together, and start from the first one's values."""
        modules = dict(model.named_modules(prefix=prefix))
        with torch.inference_mode(False):
            self.shard_adapters(model, prefix)
            for name, module in modules.items():
                if layouts_of(module):
                    self._shard_new_parameters(name, module)
            for name, module in modules.items():
                if not layouts_of(module) and is_newcomer(module):
                    parent = modules.get(parent_of(name), module)
                    self._shard_new_module(name, module, parent)
                    short = name.rpartition(".")[2]
                    if replicas.is_replica(module) and short in readers.may_read(parent):
                        replicas.bind_children(parent, [short])

    def _shard_new_parameters(self, name: str, module: nn.Module) -> None:
        layouts = layouts_of(module)
        is_replica = not hasattr(module, "_tp_layer")
        for short, parameter in torch_compat.parameters(module).items():
            if parameter is None or isinstance(parameter, DTensor):
                continue
            shape, placement = layouts.get(short, (None, Replicate()))
            if parameter.shape != shape and not is_replica:
                problem = f"it was assigned after `parallelize`, with shape {list(parameter.shape)}"
                cure = "change the model's shapes before `parallelize`, or replace the whole layer"
                raise refusal(f"{name}.{short}", f"{problem}; {cure}")
            distribute(module, short, self.mesh, placement)

    def _shard_new_module(self, name: str, module: nn.Module, parent: nn.Module) -> None:
        if isinstance(module, ShardedModule):
            raise refusal(name, "it is sharded already; put in torch's own module")
        style: Any = self.styles.get(name)
        weight = current(torch_compat.parameters(module).get("weight"))
        if isinstance(weight, DTensor) and not weight.placements[0].is_replicate():  # it is tied
            is_table = isinstance(module, nn.Embedding)
            style = NAMED["embedding_rowwise" if is_table else "colwise_gather_output"]
        if style is not None and not style.why_not(module, self.mesh.size()):
            layer = style.apply(module, self.mesh)
            layer.name = name
            layer.calls = self.calls
            set_place(module, Place(is_head=isinstance(module, nn.Linear)))
            return
        replicas.replicate(module, self.mesh)
        place = place_of(module) or place_inside(parent, place_of(parent) or Place())
        if place.tokens or place.unit is not None:
            set_place(module, Place(place.tokens, place.unit, is_new=True))
            warn_once(f"{name} was put in after `parallelize`, so the layers around it are slower")


def _stands_alone(model: nn.Module, name: str, style: Style) -> bool:
    module = model.get_submodule(name)
    place = place_of(module) or Place()
    if place.tokens or place.unit is not None:
        return False
    is_gathered = isinstance(style, FusedColwiseParallel) and style.whole_features
    return is_gathered or isinstance(module, nn.Embedding | nn.LSTM)
