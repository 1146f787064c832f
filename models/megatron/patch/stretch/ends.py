"""GPTModel's embedding and head, which join the first and the last stretch."""

import contextlib
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from megatron.core import tensor_parallel
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.tensor_parallel import ColumnParallelLinear, VocabParallelEmbedding
from torch import Tensor

from tp_layers.models.megatron.patch import hooks
from tp_layers.models.megatron.patch.stretch import recognition
from tp_layers.models.megatron.patch.stretch.route import Route
from tp_layers.models.megatron.patch.stretch.steps import Stretch
from tp_layers.schedule import dropout
from tp_layers.schedule.shadows import shadowed
from tp_layers.schedule.stretch import Move

_REDUCTIONS = (
    "reduce_scatter_to_sequence_parallel_region",
    "reduce_from_tensor_model_parallel_region",
)


def may_join_embedding(model: Any) -> bool:
    embedding = model.embedding
    return not (
        recognition.why_not_stock(embedding, LanguageModelEmbedding)
        or recognition.why_not_stock(embedding.word_embeddings, VocabParallelEmbedding)
        or embedding.tokentype_embeddings is not None
        or (embedding.config.sequence_parallel and not embedding.scatter_to_sequence_parallel)
        or any(map(hooks.has_hooks, embedding.modules()))
    )


def embedding_terms(embedding: Any, rank: int, *args: Any, **kwargs: Any) -> Tensor:
    """[sequence, batch, hidden], whose sum over the ranks is the embedding before its dropout."""
    words = embedding.word_embeddings
    with contextlib.ExitStack() as stack:
        stack.enter_context(shadowed(words, forward=MethodType(_look_up_only(), words)))
        stack.enter_context(shadowed(embedding.embedding_dropout, forward=lambda x: x))
        stack.enter_context(shadowed(embedding, scatter_to_sequence_parallel=False))
        if embedding.add_position_embedding and rank:
            look_up = embedding.position_embeddings.forward

            def nothing(ids: Tensor) -> Tensor:
                # Only one rank adds the positions, but each needs their whole gradient.
                positions = look_up(ids)
                return positions - positions.detach()

            stack.enter_context(shadowed(embedding.position_embeddings, forward=nothing))
        return LanguageModelEmbedding.forward(embedding, *args, **kwargs)


def add_embedding(stretch: Stretch, embedding: Any) -> None:
    """The stretch starts from `embedding_terms`."""
    module = embedding.embedding_dropout
    stream = stretch.stream
    drop = None
    if module.training and module.p:
        own_generator = tensor_parallel.get_cuda_rng_tracker().fork
        with own_generator() if stretch.chunks.is_sharded else contextlib.nullcontext():
            drop = dropout.draw(module, module.p, stretch.like, stretch.chunks)

    def keep(x: Tensor, index: int) -> Tensor:
        stream[index] = x if drop is None else drop(x, index)
        return stream[index]

    stretch.steps += [Move.SUM, keep]


def may_join_head(model: Any) -> bool:
    if not model.post_process or not isinstance(model.output_layer, ColumnParallelLinear):
        return False
    head = model.output_layer
    norm = model.decoder.final_layernorm
    return not (
        norm is None
        or not recognition.is_norm(norm)
        or any(map(hooks.has_hooks, (norm, head)))
        or recognition.why_not_linear(head, model.config)
        or head.skip_bias_add
    )


class Head:
    """Adds the final norm and the head to a stretch, and then answers for both."""

    def __init__(self, stretch: Stretch, model: Any) -> None:
        self._norm = model.decoder.final_layernorm
        self._layer = model.output_layer
        self._weight = None
        if model.share_embeddings_and_output_weights:
            self._weight = model.shared_embedding_or_output_weight()
        self._normed: list[Any] = [None] * stretch.chunks.count
        stretch.add_module(self._norm)
        stretch.steps.append(self._keep)
        stretch.end_with_column(self._layer, self._weight)

    def answer(self, route: Route, stretch: Stretch, hidden: Tensor, logits: Tensor) -> None:
        """For the rest of the model's call, if the two are given what the stretch gave them."""
        normed = stretch.joined(self._normed)
        self._normed.clear()
        norm = self._norm.forward
        answers = [logits]  # the loss overwrites or drops them

        def head(x: Tensor, *args: Any, weight: Any = None, **options: Any) -> Any:
            is_expected = x is normed and weight is self._weight
            if answers and is_expected and not args and not any(options.values()):
                return answers.pop(), None
            return type(self._layer).forward(self._layer, x, *args, weight=weight, **options)

        route.enter_context(
            shadowed(self._norm, forward=lambda x: normed if x is hidden else norm(x))
        )
        route.enter_context(shadowed(self._layer, forward=head))

    def _keep(self, x: Tensor, index: int) -> Tensor:
        self._normed[index] = x
        return x


@functools.cache
def _look_up_only() -> FunctionType:
    """VocabParallelEmbedding's own forward, without its sum over the ranks."""
    stock = inspect.unwrap(VocabParallelEmbedding.forward)
    names = stock.__globals__ | dict.fromkeys(_REDUCTIONS, lambda terms, *_, **__: terms)
    return FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
