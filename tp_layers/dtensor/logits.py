"""The logits of a call with `labels=`: sharded by vocabulary, until a program computes on them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from tp_layers.dtensor import audit, moves
from tp_layers.dtensor.layer import Layer
from tp_layers.dtensor.lazy_sum import READS_NO_VALUE
from tp_layers.dtensor.linear import as_dtensor
from tp_layers.kernels import torch_compat

_PROPERTIES = ("requires_grad", "grad_fn", "is_leaf", "is_nested", "is_sparse")
_ON_THE_DTENSOR = {
    *READS_NO_VALUE,
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.stride, Tensor.element_size),
}
_ON_THE_SHARD = (Tensor.detach, Tensor.float)  # accelerate converts all that a model returns


class Logits(DTensor):
    """A DTensor that gives whole, plain results. All ranks must compute on it together."""

    __slots__ = ()

    @staticmethod
    @audit.unwatched
    def of(shard: Tensor, layer: Layer, vocabulary: int) -> Tensor:
        shape = (*shard.shape[:-1], vocabulary)
        logits = as_dtensor(shard, layer, Shard(shard.dim() - 1), shape)
        vars(logits).update(shard=shard, layer=layer)
        logits.__class__ = Logits
        return logits

    def full_tensor(self, **_: Any) -> Tensor:
        own = vars(self)
        if "whole" not in own:
            with torch.set_grad_enabled(own["shard"].requires_grad):  # even if this use needs none
                own["whole"] = self._gatherer()(own["shard"])
        return own["whole"]

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """The loss is computed from the shard, so the gradient passes through that."""
        gather = self._gatherer()
        group = vars(self)["layer"].group

        def on_shard(grad: Tensor) -> Tensor | None:
            changed = hook(gather(grad))
            return None if changed is None else moves.split_features(changed, group)

        return vars(self)["shard"].register_hook(on_shard)

    def retain_grad(self) -> None:
        if "grads" not in vars(self):
            self.register_hook(vars(self).setdefault("grads", []).append)

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        grads = vars(self).get("grads")
        return functools.reduce(torch.add, grads) if grads else None

    def _gatherer(self) -> Callable[[Tensor], Tensor]:
        group = vars(self)["layer"].group
        return functools.partial(moves.gather_features, group=group, total=self.shape[-1])

    def tolist(self) -> Any:
        return self.full_tensor().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _ON_THE_DTENSOR:
            with torch_compat.DisableTorchFunction():
                return function(*args, **kwargs or {})
        if function in _ON_THE_SHARD and "whole" not in (own := vars(args[0])):
            return Logits.of(function(own["shard"]), own["layer"], args[0].shape[-1])
        if function is torch.autograd.grad:
            outputs = torch_compat.tree_map_only(cls, cls.full_tensor, args[0])
            shards = torch_compat.tree_map_only(cls, lambda x: vars(x)["shard"], args[1])
            grads = zip(args[1], function(outputs, shards, **kwargs), strict=True)
            return tuple(
                x._gatherer()(grad) if isinstance(x, cls) and grad is not None else grad
                for x, grad in grads
            )
        args, kwargs = torch_compat.tree_map_only(cls, cls.full_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)
