"""peft's LoRA: y = base(x) + B(A(dropout(x))), with peft's own forward.

             base     A                    B
    Column   Column   replicated           Column
    Row      Row      Row                  replicated

So only the narrow matrix between A and B travels in addition to the base layer's.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from tp_layers.dtensor import audit, dense
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.plan import Style, Styles, is_column
from tp_layers.dtensor.wrapping import is_wrapped, wrap_input
from tp_layers.kernels import torch_compat


def is_adapted(module: nn.Module) -> bool:
    return "base_layer" in torch_compat.children(module)


def check_adapters(model: nn.Module) -> None:
    for name, part in model.named_modules():
        if is_adapted(part) and type(part).__name__ == "ParamWrapper":
            cure = "give peft only linear layers, such as target_modules=['q_proj', 'v_proj']"
            raise audit.refusal(name, f"peft adapts a bare parameter of it; {cure}")
        if type(part).__name__.startswith("TrainableTokens"):
            reason = "`trainable_token_indices` reads its rows; use `modules_to_save` instead"
            raise audit.refusal(name, reason)


def expanded(model: nn.Module, styles: Styles) -> Styles:
    """With each adapted layer's style handed on to the linears in it."""
    result: Styles = {}
    for name, style in styles.items():
        module = model.get_submodule(name)
        result |= leaves(name, module, style) if is_adapted(module) else {name: style}
    return result


def leaves(name: str, adapted: Any, style: Style | None) -> Styles:
    if style is None:
        return {}
    is_lora = type(adapted).__module__ == "peft.tuners.lora.layer"
    if not is_lora or not dense.is_linear(adapted.base_layer) or adapted.lora_variant:
        raise audit.refusal(name, "of peft's adapters, only plain LoRA on nn.Linear can be")
    half = "lora_B" if is_column(style) else "lora_A"
    halves = [f"{name}.{half}.{adapter}" for adapter in getattr(adapted, half)]
    return dict.fromkeys([f"{name}.base_layer", *halves], style)


def check_shapes(name: str, adapted: Any) -> None:
    """Of adapters that were added after `parallelize`."""
    base = adapted.base_layer
    if dense.is_linear(base) and (adapted.in_features, adapted.out_features) != _features(base):
        reason = "peft has built its adapter for a shard; call `get_peft_model` first"
        raise audit.refusal(name, reason)


def keep_shapes_whole(layers: Any) -> None:
    """On a mesh named "tp", this module of peft's would build adapters for one rank's shard."""
    stock = getattr(layers, "_get_in_out_features", None)

    def features(module: nn.Module) -> Any:
        is_ours = "_tp_layer" in vars(module) and dense.is_linear(module)
        return _features(module) if is_ours else stock(module)  # type: ignore[misc]

    layers._get_in_out_features = features


def refuse_starts_from_shards(layers: Any) -> None:
    """PiSSA and its kin factorize the weight, and would leave parameters without memory."""

    def guarded(stock: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(stock)
        def start(adapted: Any, *args: Any, **kwargs: Any) -> Any:
            if "_tp_layer" in vars(adapted.get_base_layer()):
                raise ValueError(
                    f"peft's {stock.__name__} needs the whole weight; call `get_peft_model` before "
                    "`parallelize`"
                )
            return stock(adapted, *args, **kwargs)

        return start

    for name, method in list(vars(layers.LoraLayer).items()):
        if name.endswith("_init") and name != "orthogonal_init":
            setattr(layers.LoraLayer, name, guarded(method))


def _features(module: nn.Module) -> tuple[int, int]:
    return dense.in_features(module), dense.out_features(module)


def install(adapted: Any, column: bool) -> None:
    layer = layer_of(adapted.base_layer)

    @audit.unwatched
    def real_input(x: Tensor) -> Tensor:
        shared = getattr(x, "shared_input", None)
        if shared is None or shared.leading is None:
            return x
        return shared.carried_by(shared.source.view_as(shared.source))  # A needs values

    def column_forward(call: Callable[[Tensor], Any], module: nn.Module, x: Tensor) -> Any:
        return call(real_input(x))

    def dropout_forward(call: Callable[[Tensor], Any], module: nn.Module, x: Tensor) -> Any:
        layer.seed_for(
            layer.leading is not None if column else not layer.has_all_features, module, x
        )
        return call(x)

    if column and not is_wrapped(adapted):
        wrap_input(adapted, column_forward)
    for dropout in adapted.lora_dropout.values():
        if not is_wrapped(dropout):
            wrap_input(dropout, dropout_forward)


def initialize(model: nn.Module, adapted: Any) -> None:
    """As peft does, so that the model starts as the one that it adapts. transformers takes A and
    B for ordinary layers, and draws both at random."""
    for adapter in getattr(adapted, "lora_B", ()):
        method = model.peft_config[adapter].init_lora_weights  # type: ignore[index,union-attr]
        if method not in (True, False, "gaussian"):
            raise ValueError(
                f"init_weights cannot redo LoRA's init_lora_weights={method!r}; call "
                "`get_peft_model` on the loaded model, or load a saved adapter with the default"
            )
        adapted.reset_lora_parameters(adapter, method)
