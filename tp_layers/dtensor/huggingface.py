"""What a transformers model needs besides its layers: its loss, initialization and saving."""

import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_layers.dtensor import dense, lora, vocabulary
from tp_layers.dtensor.call import Calls
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.logits import Logits
from tp_layers.dtensor.parameters import initialize_whole
from tp_layers.dtensor.plan import Styles, is_column
from tp_layers.dtensor.wrapping import Method, wrap, wrap_method


def is_pretrained_model(module: nn.Module) -> bool:
    """Imports nothing: a program with such a model has imported transformers itself."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def without_peft(model: nn.Module) -> nn.Module:
    """The model inside a PeftModel, to which plans refer."""
    peft = sys.modules.get("peft")
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def head_of(model: Any) -> nn.Module | None:
    return model.get_output_embeddings() if is_pretrained_model(model) else None


def table_of(model: Any) -> nn.Module | None:
    """The input embedding, if it is a table."""
    try:
        table = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return table if isinstance(dense.base_of(table), nn.Embedding) else None


def head_for_loss(model: Any, styles: Styles) -> str | None:
    """The head of a model whose loss can take sharded logits."""
    if not is_pretrained_model(model):
        return None
    from transformers.loss.loss_utils import ForCausalLMLoss

    names = inspect.unwrap(type(model).forward).__code__.co_names
    if "loss_function" not in names or model.loss_function is not ForCausalLMLoss:
        return None
    head: Any = head_of(model)
    name = next((name for name, module in model.named_modules() if module is head), "")
    style: Any = styles.get(name)
    return name if is_column(style) and style.whole_features and dense.is_linear(head) else None


def install(model: Any, calls: Calls, shards_loss: bool) -> None:
    for module in filter(is_pretrained_model, model.modules()):
        wrap_method(module, "_init_weights", _init_weights)
        wrap_method(module, "resize_token_embeddings", _resize_token_embeddings)
    wrap_method(model, "save_pretrained", _save_pretrained)
    wrap_method(model, "initialize_weights", _initialize_weights)
    if hasattr(model, "_get_static_cache_init_shape"):  # or it counts all ranks' heads
        wrap_method(model, "_get_static_cache_init_shape", lambda inner, self: None)
    if shards_loss:
        _shard_loss(model, calls)


def _resize_token_embeddings(
    inner: Method,
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> nn.Module:
    table = model.get_input_embeddings()
    size = len(table.weight)
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise ValueError(
            "a sharded embedding cannot change its size; call `resize_token_embeddings` before "
            "`parallelize`"
        )
    return table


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
    """A training call with `labels=` never gathers its logits, and returns them sharded."""
    from transformers.loss.loss_utils import ForCausalLMLoss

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
            return output[0], Logits.of(output[1], layer_of(head), head.out_features), *output[2:]
        output.logits = Logits.of(output.logits, layer_of(head), head.out_features)
        return output

    model.loss_function = loss_function
    wrap(model, forward)


def _can_leave_logits_sharded(head: nn.Module | None, calls: Calls) -> bool:
    if not isinstance(head, nn.Linear) or not hasattr(head, "_tp_layer"):
        return False
    return layer_of(head).whole_features and layer_of(head).calls is calls
