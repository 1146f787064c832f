"""The embedding and the cross-entropy, with each rank holding a range of the vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_layers.collectives import gather_tokens, summed
from tp_layers.dtensor import audit
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.lazy_sum import LazySum
from tp_layers.dtensor.linear import reduced
from tp_layers.dtensor.parameters import call_with, shard_of
from tp_layers.dtensor.shares import chunk
from tp_layers.dtensor.wrapping import original_class
from tp_layers.kernels.runtime.group import Group


def why_not_by_vocabulary(embedding: nn.Embedding) -> str | None:
    if embedding.max_norm is not None or embedding.scale_grad_by_freq or embedding.sparse:
        return "max_norm, scale_grad_by_freq and sparse need the whole table"
    # transformers' scaled embeddings only multiply the rows. Other subclasses may read the ids.
    kind = type(embedding)
    is_known = kind.forward is nn.Embedding.forward or kind.__name__.endswith("ScaledWordEmbedding")
    if not is_known or "forward" in vars(embedding):
        return f"{kind.__name__} has a forward of its own"
    if [name for name, _ in embedding.named_parameters()] != ["weight"]:
        return f"{kind.__name__} does more than look up rows"
    return None


def _own_ids(ids: Tensor, total: int, group: Group) -> tuple[Tensor, Tensor]:
    """Indices into this rank's range, and which of them count. An id outside the vocabulary
    becomes an index outside the range, so that every rank raises as the whole model would."""
    start, length = chunk(total, group.rank, group.size)
    own = (ids >= start) & (ids < start + length)
    return torch.where(own, ids - start, length * ((ids < 0) | (ids >= total))), own


@audit.unwatched
def embedding_forward(module: nn.Embedding, input: Tensor) -> Tensor:
    layer, padding = layer_of(module), module.padding_idx
    look_up = original_class(module).forward
    ids = input.full_tensor() if isinstance(input, DTensor) else input
    indices, own = _own_ids(ids, module.num_embeddings, layer.group)
    start, length = chunk(module.num_embeddings, layer.group.rank, layer.group.size)
    try:
        if padding is not None:
            module.padding_idx = padding - start if start <= padding < start + length else None
        shard = [(module, "weight", shard_of(module))]
        rows = call_with(shard, lambda: look_up(module, indices))
    finally:
        module.padding_idx = padding
    scatter = layer.sequence_dim is not None
    terms = rows.masked_fill(~own[..., None], 0)
    route = None if torch.compiler.is_compiling() else layer.route
    if not scatter and layer.use_local_output and route and route.takes_terms(module, terms):
        return LazySum.of(terms, layer.group)
    return reduced(lambda x: summed(x, layer.group, scatter), terms, layer)


@audit.unwatched
def cross_entropy(
    logits: Tensor, targets: Tensor, total: int, group: Group, ignore_index: int
) -> Tensor:
    """The sum over tokens, for logits [tokens, this rank's range]. Two numbers a token travel."""
    ignored = targets == ignore_index
    indices, own = _own_ids(targets.masked_fill(ignored, 0), total, group)
    normalizer, picked = _RangeTerms.apply(logits, indices[:, None])
    parts = torch.stack([normalizer, picked.masked_fill(~own, 0)])[None]
    normalizers, picks = gather_tokens(parts, group, group.size).unbind(1)  # [ranks, tokens]
    return (normalizers.logsumexp(0) - picks.sum(0)).masked_fill(ignored, 0).sum()


class _RangeTerms(torch.autograd.Function):
    """Each row's logsumexp and its logit at `indices`. Autograd's own would make several more
    tensors as large as the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        softmax = logits.softmax(1)
        ctx.save_for_backward(softmax, indices)
        return logits.amax(1) - softmax.amax(1).log(), logits.gather(1, indices)[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad_normalizer: Tensor, grad_picked: Tensor) -> tuple[Tensor, None]:
        softmax, indices = ctx.saved_tensors
        grad = softmax * grad_normalizer[:, None]
        return grad.scatter_add_(1, indices, grad_picked[:, None]), None
