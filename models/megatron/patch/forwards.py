"""The patched `forward`: ours where it can take the call, and stock's elsewhere."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

from tp_layers.kernels import settings
from tp_layers.kernels.comm.call import SMALL_ROWS
from tp_layers.kernels.errors import warn_once
from tp_layers.models.megatron.installed import package_of
from tp_layers.models.megatron.patch import families, first_run
from tp_layers.models.megatron.patch.linears import Options

Forward = Callable[..., Any]


def for_class(cls: Any, options: Options) -> Forward:
    def inherited(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return super(cls, layer).forward(*args, **kwargs)

    return _fused_forward(cls, options, vars(cls).get("forward", inherited))


def for_instance(layer: Any, options: Options) -> Forward:
    former: Any = type(layer)

    def of_the_class(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # The layer's class may have changed since. Whoever wraps us expects the former one's.
        is_outermost = getattr(layer.forward, "__func__", None) is forward
        cls = type(layer) if is_outermost else former
        return cls.forward(layer, *args, **kwargs)

    forward = _fused_forward(families.base_of(layer), options, of_the_class, former)
    return MethodType(forward, layer)


def _fused_forward(cls: Any, options: Options, stock: Forward, former: Any = None) -> Forward:
    """For a layer that still has the class `former`, `stock` comes down to that class's own."""
    fused = families.FAMILIES[cls].FORWARDS[cls]
    ours = list(inspect.signature(fused).parameters)[2:]  # after the layer and the options
    # An argument that a newer Megatron has added is harmless while it has its default.
    defaults = {name: p.default for name, p in inspect.signature(cls.forward).parameters.items()}
    decoding_rows: dict[int, int] = {}  # by the id of each layer that has run without autograd

    def unsupported(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        unknown = [k for k, v in kwargs.items() if k not in ours and defaults.get(k, ...) is not v]
        if unknown or len(args) > len(ours):
            return f"its argument {', '.join(unknown) or len(args)} is not supported"
        # A tensor subclass, such as a quantised weight, may give the matmul another meaning.
        for tensor in (layer.weight, *args, *kwargs.values()):
            if isinstance(tensor, torch.Tensor) and is_foreign(type(tensor)):
                return f"it is given a {type(tensor).__name__}"
        return None

    @functools.wraps(cls.forward)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # In decoding we would launch just what stock does, and the host's time is all that counts.
        # So this test calls no Python function.
        infers = args and not torch.is_grad_enabled()
        if (
            infers
            and decoding_rows
            and args[0].shape[:-1].numel() < decoding_rows.get(id(layer), 0)
        ):
            return (former.forward if type(layer) is former else stock)(layer, *args, **kwargs)
        reporting = not torch.compiler.is_compiling()
        if reporting:
            first_run.find_model(layer)
        reason = families.fallback_reason(layer, cls) or unsupported(layer, args, kwargs)
        if reason is None:
            known = {name: value for name, value in kwargs.items() if name in ours}
            output = fused(layer, options, *args, **known)
        else:
            warn_once(f"a {cls.__name__} runs stock's forward: {reason}")
            output = stock(layer, *args, **kwargs)
        if reporting:
            first_run.record(layer, reason)
            if infers and reason is None and id(layer) not in decoding_rows:
                decoding_rows[id(layer)] = _decoding_rows(layer, args[0], options)
                weakref.finalize(layer, decoding_rows.pop, id(layer)).atexit = False
        return output

    vars(forward).update(fused_forward=forward, options=options)
    return forward


def is_foreign(cls: type) -> bool:
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return False
    return package_of(cls.__module__) not in ("torch", "tp_layers")


def _decoding_rows(layer: Any, input: torch.Tensor, options: Options) -> int:
    """Below this many rows of input, a call without autograd is left to stock."""
    if input.is_cpu or options.backend or settings.backend():
        return 0
    is_row = getattr(layer, "parallel_mode", None) == "row" or hasattr(layer, "input_is_parallel")
    is_shard = layer.sequence_parallel and not is_row
    return SMALL_ROWS * (1 if is_shard else layer.config.tensor_model_parallel_size)
