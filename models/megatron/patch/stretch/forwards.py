"""The patched `forward` of TransformerLayer, and of the two modules that run such layers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from tp_layers.kernels import torch_compat
from tp_layers.models.megatron.patch import first_run, hooks
from tp_layers.models.megatron.patch.stock_code import is_stock
from tp_layers.models.megatron.patch.stretch import choosing, ends, route
from tp_layers.models.megatron.patch.stretch.route import Route
from tp_layers.models.megatron.patch.stretch.steps import Stretch, operands_of
from tp_layers.schedule import choice
from tp_layers.schedule.choice import Pipelining
from tp_layers.schedule.shadows import shadowed

Forward = Callable[..., Any]

_MODEL_METHODS = [name for name in ("_preprocess", "_postprocess") if hasattr(GPTModel, name)]


def replacements() -> list[tuple[Any, str, Forward]]:
    """Each as (the class, the method's name, ours)."""
    ours = {
        TransformerLayer: _layer_forward,
        TransformerBlock: _block_forward,
        GPTModel: _model_forward,
    }
    return [(cls, "forward", _around(cls.forward, forward)) for cls, forward in ours.items()]


def _around(stock: Forward, ours: Forward) -> Forward:
    @functools.wraps(stock)
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs.get("inference_context") is not None:
            return stock(module, *args, **kwargs)
        return ours(stock, module, args, kwargs)

    return forward


def _model_forward(stock: Forward, model: Any, args: Any, kwargs: Any) -> Any:
    is_known = (
        is_stock(stock, "forward")
        and all(is_stock(getattr(model, name), name) for name in _MODEL_METHODS)
        and not getattr(model.config, "mtp_num_layers", None)
        and not any(kwargs.get(name) for name in (*choosing.CACHES, "runtime_gather_output"))
        and not kwargs.get("extra_block_kwargs")
        and getattr(model.decoder.forward, "__func__", None) is TransformerBlock.forward
        and is_stock(TransformerBlock.forward, "forward")
        and not hooks.has_hooks(model.decoder)
        and not _is_recomputed(model.decoder)
    )
    own = Route(model.decoder, model, joins_ends=is_known)
    ids = args[0] if args else kwargs.get("input_ids")
    like = None
    if model.pre_process and isinstance(ids, Tensor) and kwargs.get("decoder_input") is None:
        like = _embedded(model, ids)
    if like is not None:
        own.is_agreed = choosing.take_vote(model, model.decoder.layers, like)
    with route.taking(own):
        if like is not None and own.is_agreed and is_known and ends.may_join_embedding(model):
            forward = functools.partial(_embedding_forward, own, like)
            own.enter_context(shadowed(model.embedding, forward=forward))
        return stock(model, *args, **kwargs)


def _block_forward(stock: Forward, block: Any, args: Any, kwargs: Any) -> Any:
    own = route.current.get()
    if own is None or own.block is not block:
        with route.taking(Route(block)):
            return _block_forward(stock, block, args, kwargs)
    # The outputs of inner layers must not reach the caller: part of their gradient passes them by.
    is_known = is_stock(stock, "forward") and not kwargs.get("extract_layer_indices")
    own.may_cross = is_known and not _is_recomputed(block)
    if own.is_agreed is None:
        hidden = args[0] if args else kwargs.get("hidden_states")
        hidden = hidden if block.pre_process else block.input_tensor
        if isinstance(hidden, Tensor):
            own.is_agreed = choosing.take_vote(own.model or block, block.layers, hidden)
    return stock(block, *args, **kwargs)


def _embedded(model: Any, ids: Tensor) -> Tensor | None:
    """A tensor like this rank's part of the embedding's output."""
    weight = getattr(getattr(model.embedding, "word_embeddings", None), "weight", None)
    ranks = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    if weight is None or ids.dim() != 2 or ids.shape[1] % ranks:
        return None
    return weight.new_empty(()).expand(ids.shape[1] // ranks, len(ids), model.config.hidden_size)


def _is_recomputed(block: Any) -> bool:
    return block.config.recompute_granularity == "full" and block.training


def _embedding_forward(own: Route, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    embedding = own.model.embedding
    first = own.block.layers[0]
    group = choosing.group_of(first)
    pipelining = None if group is None or hooks.has_hooks(first) else choosing.choose(first, like)
    if group is None or not isinstance(pipelining, Pipelining):
        return type(embedding).forward(embedding, *args, **kwargs)
    terms = ends.embedding_terms(embedding, group.rank, *args, **kwargs)
    stretch = Stretch(like, operands_of(first.self_attention.linear_qkv, like), pipelining)
    ends.add_embedding(stretch, embedding)
    return _run_into(first, stretch, terms, own)


def _layer_forward(stock: Forward, layer: Any, args: Any, kwargs: Any) -> Any:
    options = dict(kwargs)
    hidden = args[0] if args else options.pop("hidden_states", None)
    if not isinstance(hidden, Tensor) or choosing.group_of(layer) is None:
        return stock(layer, *args, **kwargs)
    own = route.current.get()
    if own is not None and layer not in own.block.layers:
        own = None
    if (own is None or own.is_agreed is None) and not torch_compat.in_backward():
        choosing.take_vote(layer, [layer], hidden)
    if own is not None and (not own.may_cross or hooks.has_hooks(layer)):
        own = None
    qkv = None if own is None else own.take(layer, hidden)
    pipelining = choosing.why_not_arguments(args, options) or choosing.choose(layer, hidden)
    first_run.record_stretch(layer.self_attention.linear_qkv, choice.describe_stretch(pipelining))
    if isinstance(pipelining, str):
        return stock(layer, *args, **kwargs)

    attention = layer.self_attention
    attended = _attend(layer, hidden, qkv, options)
    del qkv
    stretch = Stretch(hidden, operands_of(attention.linear_proj, hidden), pipelining)
    stretch.stream[:] = stretch.chunks.of_shard(hidden)
    stretch.add_residual(layer, layer.self_attn_bda, stretch.add_linear(attention.linear_proj))
    stretch.add_module(layer.pre_mlp_layernorm)
    stretch.add_residual(layer, layer.mlp_bda, stretch.add_mlp(layer.mlp))
    return _run_onwards(layer, stretch, attended, own), None


def _attend(layer: Any, hidden: Tensor, qkv: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Attention's own forward, up to the input of its output projection."""
    attention = layer.self_attention
    given = {name: value for name, value in options.items() if name in choosing.FOR_ATTENTION}
    with contextlib.ExitStack() as stack:
        stack.enter_context(shadowed(attention.linear_proj, forward=lambda x: (x, None)))
        if qkv is None:
            input = layer.input_layernorm(hidden)
        else:
            input = hidden.new_full((), torch.nan).expand(hidden.shape)  # only its shape counts
            stack.enter_context(shadowed(attention.linear_qkv, forward=lambda _: (qkv, None)))
        return attention(input, **{"attention_mask": None, **given})[0]


def _run_onwards(layer: Any, stretch: Stretch, input: Tensor, own: Route | None) -> Tensor:
    """Runs the stretch as far beyond its layer as it may go, and returns that layer's output."""
    following = None if own is None else own.following(layer)
    if own is not None and following is not None and choosing.may_enter(following, stretch.like):
        return _run_into(following, stretch, input, own)
    if own is not None and following is None and own.joins_ends and ends.may_join_head(own.model):
        head = ends.Head(stretch, own.model)
        logits: Any = stretch.run(input)
        output = stretch.joined(stretch.stream)
        head.answer(own, stretch, output, logits)
        return output
    stretch.run(input)
    return stretch.joined(stretch.stream)


def _run_into(layer: Any, stretch: Stretch, input: Tensor, own: Route) -> Tensor:
    """Ends the stretch with the QKV of `layer`, and returns that layer's input."""
    stretch.add_module(layer.input_layernorm)
    stretch.end_with_column(layer.self_attention.linear_qkv)
    qkv: Any = stretch.run(input)
    output = stretch.joined(stretch.stream)
    own.leave(layer, output, qkv)
    return output
