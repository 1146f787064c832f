"""What a transformers model needs besides its layers: its plan, loss, initialization and saving."""

import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from tp_layers.dtensor import audit, experts, lora, plan, vocabulary
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.linear import as_dtensor
from tp_layers.dtensor.parameters import initialize_whole
from tp_layers.dtensor.plan import NAMED, Styles
from tp_layers.dtensor.wrapping import Method, wrap, wrap_method
from tp_layers.kernels.errors import warn_once


def is_pretrained_model(module: nn.Module) -> bool:
    """Imports nothing: a program with such a model has imported transformers itself."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def without_peft(model: nn.Module) -> nn.Module:
    """The model inside a PeftModel, to which plans refer."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def head_of(model: Any) -> nn.Module | None:
    """That of a model whose loss can take sharded logits."""
    return model.get_output_embeddings() if is_pretrained_model(model) else None


def _mentions(module: nn.Module, name: str) -> bool:
    return name in inspect.unwrap(type(module).forward).__code__.co_names


def without_experts(model: nn.Module, own_plan: dict[str, Any]) -> dict[str, Any]:
    """The plans of earlier releases cut each expert, where `improve` deals them out whole."""
    names = []
    for name, module in model.named_modules():
        if experts.is_experts(module):
            names += [name, *dict(module.named_parameters(prefix=name))]
    return plan.without(own_plan, names)


def _add_experts(model: nn.Module, styles: Styles) -> None:
    for name, module in model.named_modules():
        if not experts.is_experts(module):
            continue
        block = plan.parent_of(name)
        if reason := experts.why_not_experts(module):
            warn_once(f"every rank holds all the experts of a {type(module).__name__}: {reason}")
            continue
        styles[name] = NAMED[plan.EXPERTS]
        if experts.is_token_wise(model.get_submodule(block)):
            for short, shared in model.get_submodule(block).named_children():
                if hasattr(shared, "gate_proj"):
                    pairs = ("gate", "colwise"), ("up", "colwise"), ("down", "rowwise")
                    for projection, style in pairs:
                        styles.setdefault(f"{block}.{short}.{projection}_proj", NAMED[style])


def improve(model: Any, styles: Styles) -> None:
    """Changes a model's own plan where it gathers without need, or asks for the impossible."""
    _add_experts(model, styles)
    for name in [name for name in styles if name.endswith(".gate_up_proj")]:
        mlp, down = plan.parent_of(name), name.removesuffix("gate_up_proj") + "down_proj"
        pair = NAMED["colwise_gather_output"], NAMED["rowwise_split_input"]
        if (styles[name], styles.get(down)) == pair and _mentions(
            model.get_submodule(mlp), "chunk"
        ):
            styles[name], styles[down] = NAMED["packed_colwise"], NAMED["rowwise"]
    names = {module: name for name, module in model.named_modules()}
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    if isinstance(table, nn.Embedding) and not vocabulary.why_not_by_vocabulary(table):
        styles.setdefault(names[table], NAMED["embedding_rowwise"])
    else:
        styles.pop(names[table], None)
        if head is not None and head.weight is table.weight:
            styles.pop(names[head], None)


def install(model: Any, calls: Calls, ranks: int, is_own_plan: bool) -> None:
    for module in filter(is_pretrained_model, model.modules()):
        wrap_method(module, "_init_weights", _init_weights)
    wrap_method(model, "save_pretrained", _save_pretrained)
    wrap_method(model, "initialize_weights", _initialize_weights)
    if is_own_plan:
        model._tp_size = ranks  # from this and its plan, `generate` sizes a static cache
    _shard_loss(model, calls)


def _init_weights(inner: Method, model: nn.Module, module: nn.Module) -> None:
    initialize_whole(module, lambda: inner(model, module))


def _initialize_weights(inner: Method, model: nn.Module) -> None:
    adapted = [m for m in model.modules() if lora.is_adapted(m)]
    fresh = [m for m in adapted if not getattr(m, "_is_hf_initialized", False)]
    inner(model)
    for module in fresh:
        lora.initialize(model, module)


def _save_pretrained(inner: Method, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """All ranks call it. One parameter at a time is gathered, and moved to the first one's CPU."""
    state = kwargs.pop("state_dict", None) or model.state_dict(keep_vars=True)
    wholes: dict[int, Tensor] = {}  # by identity, so that tied weights are stored once
    with torch.no_grad():
        for tensor in {id(tensor): tensor for tensor in state.values()}.values():
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if dist.get_rank() == 0:
                wholes[id(tensor)] = whole.detach().cpu()
    gathered = {name: wholes[id(tensor)] for name, tensor in state.items() if wholes}
    try:
        inner(model, *args, state_dict=gathered, **kwargs)
    finally:  # the others may go on to read the files
        mesh = next(p.device_mesh for p in model.parameters() if isinstance(p, DTensor))
        for group in mesh.get_all_groups():
            dist.barrier(group)


def _shard_loss(model: Any, calls: Calls) -> None:
    """A training call with `labels=` never gathers its logits, and returns them as a DTensor."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    if not _mentions(model, "loss_function") or model.loss_function is not ForCausalLMLoss:
        return

    def loss_function(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        call: Any = calls.current
        if call is None or call.sharded_head is None:
            options = num_items_in_batch, ignore_index, shift_labels
            return ForCausalLMLoss(logits, labels, vocab_size, *options, **kwargs)
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets, rows = shift_labels.flatten().to(logits.device), logits.flatten(0, -2).float()
        group = call.sharded_head.group
        loss = vocabulary.cross_entropy(rows, targets, call.vocabulary, group, ignore_index)
        count = (
            (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        )
        return loss / (count.to(loss.device) if isinstance(count, Tensor) else count)

    def forward(inner: Method, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        trains = self.training and kwargs.get("labels") is not None
        # A compiled graph cannot return a DTensor that backward then does not reach.
        if not trains or self.loss_function is not loss_function or torch.compiler.is_compiling():
            return inner(self, *args, **kwargs)
        head = self.get_output_embeddings()
        call: Any = calls.current
        if call.whole_logits or not _can_leave_logits_sharded(head, calls):
            return inner(self, *args, **kwargs)
        try:
            call.sharded_head = layer_of(head)
            call.vocabulary = head.out_features
            output = inner(self, *args, **kwargs)
        finally:
            call.sharded_head = None
        layer_of(head).seed_for(False, self, output[0])
        if isinstance(output, tuple):
            return output[0], _whole_logits(output[1], head), *output[2:]
        output.logits = _whole_logits(output.logits, head)
        return output

    model.loss_function = loss_function
    wrap(model, forward)


def _can_leave_logits_sharded(head: nn.Module | None, calls: Calls) -> bool:
    if not isinstance(head, nn.Linear) or not hasattr(head, "_tp_layer"):
        return False
    return layer_of(head).whole_features and layer_of(head).calls is calls


@audit.unwatched
def _whole_logits(logits: Tensor, head: nn.Linear) -> Tensor:
    shape = (*logits.shape[:-1], head.out_features)
    return as_dtensor(logits, layer_of(head), Shard(logits.dim() - 1), shape)
