"""Which of Megatron's layers we can serve, and the reason for each that we cannot."""

import sys
from typing import Any

from tp_layers.models.megatron.installed import has_transformer_engine, mindspeed_is_loaded
from tp_layers.models.megatron.patch import linears

# A family is a module with FORWARDS, METHODS, STOCK_CODE, the three `_reason` functions, for a
# stretch `operands` and `why_not_in_stretch`, and `why_not_in_expert`.
FAMILIES: dict[type, Any] = dict.fromkeys(linears.FORWARDS, linears)
_GROUPED: dict[type, Any] = {}  # layers that hold several experts, with their family
if has_transformer_engine() and not mindspeed_is_loaded():  # which fakes the package
    from tp_layers.models.megatron.patch import te_linears

    FAMILIES |= dict.fromkeys(te_linears.FORWARDS, te_linears)
    _GROUPED |= dict.fromkeys(te_linears.GROUPED, te_linears)
CLASSES: tuple[Any, ...] = tuple(FAMILIES)

_BATCH_INVARIANT = "megatron.core.transformer.custom_layers.batch_invariant_kernels"


def base_of(layer: Any) -> type:
    return next(cls for cls in CLASSES if isinstance(layer, cls))


def is_fused(method: Any) -> bool:
    """Whether this bound method is our forward itself. A wrapper of it copies its attributes."""
    function = getattr(method, "__func__", None)
    return function is not None and getattr(function, "fused_forward", None) is function


def overrides_forward(layer: Any, base: Any) -> str | None:
    """The forward, or a method that it calls, which this layer or its subclass has replaced."""
    own = vars(layer)
    for name in FAMILIES[base].METHODS[base]:
        if name in own and not is_fused(own[name]):
            return name
        if type(layer) is not base and getattr(type(layer), name) is not getattr(base, name):
            return name
    return None


def fallback_reason(layer: Any, base: type) -> str | None:
    """Why this call must run stock's forward, or None if ours can take its place."""
    return _why_not_stock(layer, base) or FAMILIES[base].fallback_reason(layer)


def why_not_in_expert(layer: Any) -> str | None:
    """Why our grouped GEMM cannot take this layer's weights."""
    if type(layer) in _GROUPED:
        return _GROUPED[type(layer)].why_not_grouped(layer)
    if not isinstance(layer, CLASSES):
        return "it is not one of Megatron's own layers"
    base = base_of(layer)
    return _why_not_stock(layer, base) or FAMILIES[base].why_not_in_expert(layer)


def _why_not_stock(layer: Any, base: type) -> str | None:
    family = FAMILIES[base]
    if method := overrides_forward(layer, base):
        return f"this {type(layer).__name__} has a {method} of its own"
    if _is_batch_invariant(layer):
        return "batch_invariant_mode is on"
    if name := family.STOCK_CODE.replaced():
        return f"{name} has been replaced"
    return None


def expected_fallback_reason(layer: Any) -> str | None:
    """As `fallback_reason`, for a layer that is not running."""
    base = base_of(layer)
    return fallback_reason(layer, base) or FAMILIES[base].expected_fallback_reason(layer)


def no_overlap_reason(layer: Any) -> str | None:
    return FAMILIES[base_of(layer)].no_overlap_reason(layer)


def _is_batch_invariant(layer: Any) -> bool:
    """The config asks for it, or `set_batch_invariant_mode` has swapped torch's GEMMs."""
    if getattr(layer.config, "batch_invariant_mode", False):
        return True
    kernels = sys.modules.get(_BATCH_INVARIANT)
    return kernels is not None and kernels.is_batch_invariant_mode_enabled()
