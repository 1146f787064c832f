"""A gathered part of a sharded tensor, which passes what is written to it on to the shards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tp_layers.kernels import torch_compat


class Window(Tensor):
    tensor: Tensor
    write_back: Callable[[], None]

    def __new__(cls, tensor: Tensor, write_back: Callable[[], None]) -> "Window":
        window = torch_compat.make_wrapper_subclass(
            cls,
            tensor.shape,
            strides=tensor.stride(),
            storage_offset=tensor.storage_offset(),
            dtype=tensor.dtype,
            device=tensor.device,
        )
        window.tensor = tensor
        window.write_back = write_back
        return window

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        plain_args, plain_kwargs = torch_compat.tree_map_only(
            Window, lambda w: w.tensor, (args, kwargs)
        )
        result = op(*plain_args, **plain_kwargs)
        if op.is_view:
            return torch_compat.tree_map_only(
                Tensor, lambda view: Window(view, args[0].write_back), result
            )
        in_place = op.overloadpacket.__name__.endswith("_")
        for window in torch_compat.tree_leaves(args[0] if in_place else kwargs.get("out")):
            if isinstance(window, Window):
                window.write_back()
                result = window if result is window.tensor else result
        return result

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.tensor.numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.clone(self.tensor)
