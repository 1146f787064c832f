"""What a model's layers know about the call that is running."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tp_layers.dtensor.containers import tensors_in
from tp_layers.kernels import torch_compat


class Call:
    """How one call shards its activations. The weights are sharded in any case."""

    def __init__(self, whole_tokens: bool, gathered: tuple[str, ...], whole_logits: bool) -> None:
        self.whole_tokens = whole_tokens  # no sequence parallelism
        self.gathered = gathered  # the attentions and MLPs that compute on all features
        self.whole_logits = whole_logits  # even where the loss could do with shards
        self.whole_router_logits = False
        self.outer: Call | None = None  # the whole model's call, if this is a part of it
        # For each list of blocks that may shard its tokens: (batch, sequence), once it has.
        self.leading: dict[str, tuple[int, ...] | None] = {}
        self.unfinished: dict[str, bool] = {}
        self.sharded_head: object = None  # the head's Layer, if it leaves the logits sharded
        self.vocabulary = 0  # that head's size
        # How each block has run. Activation checkpointing must run it the same way again.
        self.stretches: dict[str, Any] = {}
        self.routes: dict[str, Any] = {}  # of the lists of blocks that are running

    def part(self, regions: list[str]) -> "Call":
        """For one run of these lists of blocks. A model may make several, of different shapes."""
        call = Call(self.whole_tokens, self.gathered, self.whole_logits)
        call.outer = self.outer or self
        call.leading = dict.fromkeys(regions)
        call.sharded_head = self.sharded_head
        call.vocabulary = self.vocabulary
        return call


class Calls:
    """The one place where a model's layers find their Call."""

    def __init__(self, seeds_dropout: bool) -> None:
        self.seeds_dropout = seeds_dropout
        self.current: Call | None = None
        self.in_forward = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the wrappers that refer to it are

    def is_gathered(self, unit: str | None) -> bool:
        call = self.current
        # A compiled block is shared by all layers as long as it does not look at a name.
        return call is not None and len(call.gathered) > 0 and unit in call.gathered

    def run(self, call: Call, forward: Callable[[], Any]) -> Any:
        before = self.current
        was_in_forward = self.in_forward
        try:
            self.current = call
            self.in_forward = True
            output = forward()
        finally:
            self.current = before
            self.in_forward = was_in_forward
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._restore_in_backward(call, output)
        return output

    def _restore_in_backward(self, call: Call, output: Any) -> None:
        """Activation checkpointing runs blocks again, perhaps after other calls."""

        def restore(grad: Tensor) -> None:
            if self.current is None or self.current.outer is not call:
                self.current = call
            call.unfinished = dict.fromkeys(call.unfinished, True)
            torch_compat.autograd_engine.queue_callback(forget)

        def forget() -> None:
            self.current = None

        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(restore)


def is_requested(option: str, model: nn.Module, arguments: dict[str, Any]) -> bool:
    """transformers' `output_...`, by argument or by the model's config."""
    return bool(arguments.get(option) or getattr(getattr(model, "config", None), option, False))
