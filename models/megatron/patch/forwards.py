"""The patched `forward` of each class: ours where it can take the call, and stock's elsewhere."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tp_layers.kernels import settings
from tp_layers.kernels.comm.call import SMALL_ROWS
from tp_layers.kernels.errors import warn_once
from tp_layers.models.megatron.installed import has_transformer_engine, mindspeed_is_loaded
from tp_layers.models.megatron.patch import first_run, linears

# A family is a module with FORWARDS and the three `why_` functions.
_FAMILIES: dict[type, Any] = dict.fromkeys(linears.FORWARDS, linears)
if has_transformer_engine() and not mindspeed_is_loaded():  # which fakes the package
    from tp_layers.models.megatron.patch import te_linears

    _FAMILIES |= dict.fromkeys(te_linears.FORWARDS, te_linears)
CLASSES: tuple[Any, ...] = tuple(_FAMILIES)
_STOCK_FORWARDS = {cls: cls.forward for cls in CLASSES}


def base_of(layer: Any) -> type:
    return next(cls for cls in CLASSES if isinstance(layer, cls))


def why_unreachable(layer: Any) -> str | None:
    is_stock = getattr(layer.forward, "__func__", None) in _STOCK_FORWARDS.values()
    if is_stock or hasattr(layer.forward, "is_fused"):
        return None
    return f"this {type(layer).__name__} has a forward of its own"


def why_expected_left(layer: Any) -> str | None:
    return _FAMILIES[base_of(layer)].why_expected_left(layer)


def why_not_overlapped(layer: Any) -> str | None:
    return _FAMILIES[base_of(layer)].why_not_overlapped(layer)


def fused_forward(cls: type, options: linears.Options) -> Callable[..., Any]:
    family, stock = _FAMILIES[cls], _STOCK_FORWARDS[cls]
    fused = family.FORWARDS[cls]
    ours = list(inspect.signature(fused).parameters)[2:]  # after the layer and the options
    # An argument that a newer Megatron has added is harmless while it has its default.
    defaults = {name: p.default for name, p in inspect.signature(stock).parameters.items()}
    decoding_rows: dict[int, int] = {}  # by the id of each layer that has run without autograd

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        # In decoding we would launch just what stock does, and the host's time is all that counts.
        # So this test calls no Python function.
        infers = args and not torch.is_grad_enabled()
        if (
            infers
            and decoding_rows
            and args[0].shape[:-1].numel() < decoding_rows.get(id(layer), 0)
        ):
            return stock(layer, *args, **kwargs)
        if reporting := not torch.compiler.is_compiling():
            first_run.find_model(layer)
        known = {name: value for name, value in kwargs.items() if name in ours}
        unknown = [k for k, v in kwargs.items() if k not in ours and defaults.get(k, ...) is not v]
        if unknown or len(args) > len(ours):
            reason: str | None = f"its argument {', '.join(unknown) or len(args)} is not supported"
        else:
            reason = family.why_left(layer)
        if reason is None:
            output = fused(layer, options, *args, **known)
        else:
            warn_once(f"a {cls.__name__} runs stock's forward: {reason}")
            output = stock(layer, *args, **kwargs)
        if reporting:
            first_run.record(layer, reason)
            if infers and id(layer) not in decoding_rows:
                decoding_rows[id(layer)] = _decoding_rows(layer, args[0], options)
                weakref.finalize(layer, decoding_rows.pop, id(layer)).atexit = False
        return output

    vars(forward)["is_fused"] = True
    return forward


def _decoding_rows(layer: Any, input: torch.Tensor, options: linears.Options) -> int:
    """Below this many rows of input, a call without autograd is left to stock."""
    if input.is_cpu or options.backend or settings.backend():
        return 0
    is_row = getattr(layer, "parallel_mode", None) == "row" or hasattr(layer, "input_is_parallel")
    is_shard = layer.sequence_parallel and not is_row
    return SMALL_ROWS * (1 if is_shard else layer.config.tensor_model_parallel_size)
