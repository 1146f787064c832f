"""The parts of a Megatron model, as the steps of a stretch. A chunk is [rows, width]."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from tp_layers.models.megatron.patch import families, first_run
from tp_layers.models.megatron.patch.hooks import gather_parameters
from tp_layers.models.megatron.patch.linears import Operands
from tp_layers.schedule import dropout, stretch
from tp_layers.schedule.choice import Pipelining
from tp_layers.schedule.chunks import Chunks, Joiner
from tp_layers.schedule.shadows import shadowed


def operands_of(layer: Any, like: Tensor, weight: Tensor | None = None) -> Operands:
    family = families.FAMILIES[families.base_of(layer)]
    return family.operands(layer, layer.forward.options, like, weight)


class Stretch:
    """Collects steps. `stream` holds this rank's chunks of the residual stream."""

    def __init__(self, like: Tensor, first: Operands, pipelining: Pipelining) -> None:
        """`like` is this rank's [sequence, batch, hidden], and `first` one of the linear layers."""
        group = first.linear.plan.group
        assert group is not None
        ranks = group.size if first.linear.plan.sequence_parallel else 1
        self.like = like
        self.chunks = Chunks(group, [like.shape[:-1].numel()] * ranks, pipelining.chunks)
        self.stream: list[Any] = [None] * pipelining.chunks
        self.steps: list[stretch.Step] = []
        self._deferral = pipelining.deferral
        self._joiner = Joiner(self.chunks)
        self._linears: list[Any] = []

    def add_linear(self, layer: Any, weight: Tensor | None = None) -> Tensor | None:
        """Returns the bias that the layer leaves to its caller."""
        gather_parameters(layer)
        norm, linear, bias = operands_of(layer, self.like, weight)
        if norm is not None:
            self.add_module(norm)
        self.steps.append(linear)
        self._linears.append(layer)
        return bias

    def add_module(self, module: Callable[[Tensor], Tensor]) -> None:
        self.steps.append(lambda x, _: module(x[:, None]).flatten(0, 1))

    def add_residual(self, layer: Any, make_bda: Any, bias: Tensor | None) -> None:
        """Megatron's bias_dropout_add."""
        bda = make_bda(layer.training, layer.config.bias_dropout_fusion)
        probability = layer.hidden_dropout if layer.training else 0.0
        stream = self.stream
        drop = None
        if probability:

            def drop_whole(ones: Tensor) -> Tensor:
                # A compiled bda draws other numbers than torch's dropout.
                return bda((ones, None), ones.new_zeros(ones.shape), probability)

            like = self.like.new_empty((), dtype=self._dtype(bias)).expand(self.like.shape)
            drop = dropout.draw(drop_whole, probability, like, self.chunks)

        def add(x: Tensor, index: int) -> Tensor:
            branch = (
                (x, bias) if drop is None else (drop(x if bias is None else x + bias, index), None)
            )
            stream[index] = bda(branch, stream[index], 0.0)
            return stream[index]

        self.steps.append(add)

    def add_mlp(self, mlp: Any) -> Tensor | None:
        """Its own forward applies the activation, between stand-ins for its linear layers."""
        bias = self.add_linear(mlp.linear_fc1)

        def activate(x: Tensor) -> Tensor:
            with contextlib.ExitStack() as stack:
                stack.enter_context(shadowed(mlp.linear_fc1, forward=lambda x: (x, bias)))
                stack.enter_context(shadowed(mlp.linear_fc2, forward=lambda x: (x, None)))
                return mlp(x)[0]

        self.add_module(activate)
        return self.add_linear(mlp.linear_fc2)

    def end_with_column(self, layer: Any, weight: Tensor | None = None) -> None:
        self.add_linear(layer, weight)
        self.steps.append(self._joiner)

    def run(self, whole: Tensor) -> Tensor | None:
        """[sequence, batch, n] -> the output of the Column that ends the steps, or None."""
        stretch.run(self.chunks, self.chunks.of_whole(whole), self.steps, self._deferral)
        self.steps.clear()
        for layer in self._linears:
            first_run.record_joined(layer)
        output = self._joiner.whole
        return None if output is None else output.view(-1, self.like.shape[1], output.shape[1])

    def joined(self, chunks: list[Tensor]) -> Tensor:
        """This rank's [sequence, batch, hidden]. Megatron's pipeline wants it to be no view."""
        output = torch.cat(chunks).view(self.like.shape)
        return make_viewless_tensor(output, output.requires_grad, keep_graph=True)

    def _dtype(self, bias: Tensor | None) -> Any:
        """Of the latest linear layer's output, plus `bias`."""
        linear: Any = self.steps[-1]
        dtype = linear.weights[0].dtype
        return dtype if bias is None else torch.promote_types(dtype, bias.dtype)
