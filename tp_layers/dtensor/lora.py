"""peft's LoRA: y = base(x) + B(A(dropout(x))), with peft's own forward.

             base     A                    B
    Column   Column   replicated           Column
    Row      Row      Row                  replicated

So only the narrow matrix between A and B travels in addition to the base layer's.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_layers.dtensor import audit
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.plan import Styles, is_column
from tp_layers.dtensor.wrapping import wrap_input
from tp_layers.kernels import torch_compat


def is_adapted(module: nn.Module) -> bool:
    return "base_layer" in torch_compat.children(module)


def expanded(model: nn.Module, styles: Styles) -> Styles:
    """With each adapted layer's style handed on to the linears in it."""
    for name, part in model.named_modules():
        if is_adapted(part) and type(part).__name__ == "ParamWrapper":
            cure = "give peft only linear layers, such as target_modules=['q_proj', 'v_proj']"
            raise audit.refusal(name, f"peft adapts a bare parameter of it; {cure}")
    result = {}
    for name, style in styles.items():
        module: Any = model.get_submodule(name)
        if not is_adapted(module):
            result[name] = style
            continue
        is_lora = type(module).__module__ == "peft.tuners.lora.layer"
        if not is_lora or not isinstance(module.base_layer, nn.Linear) or module.lora_variant:
            raise audit.refusal(name, "of peft's adapters, only plain LoRA on nn.Linear can be")
        result[f"{name}.base_layer"] = style
        half = "lora_B" if is_column(style) else "lora_A"
        result |= {f"{name}.{half}.{adapter}": style for adapter in getattr(module, half)}
    return result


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

    if column:
        wrap_input(adapted, column_forward)
        for half in adapted.lora_B.values():
            layer_of(half).takes_tokens = True
    for dropout in adapted.lora_dropout.values():
        wrap_input(dropout, dropout_forward)


def adapter_count(model: nn.Module) -> int:
    return len(getattr(model, "peft_config", ()))


def refuse_late_adapters(model: nn.Module, adapters: int) -> None:
    """peft would build them for a model that is not sharded."""
    if adapter_count(model) > adapters:
        late = (name for name, p in model.named_parameters() if not isinstance(p, DTensor))
        reason = "it was added after `parallelize`; call `get_peft_model` first"
        raise audit.refusal(next(late, "an adapter"), reason)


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
