"""Sequence parallelism over a model's list of blocks.

The first block's input [batch, sequence, hidden] is read as batch × sequence tokens, and each rank
keeps a run of them, as [1, its tokens, hidden]. The last block's output is gathered again. Runs
of tokens suit any length, and unlike slices of dimension 1 they gather without a transpose.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.utils._pytree import tree_leaves

from tp_layers.collectives import gather_tokens, split_tokens
from tp_layers.dtensor import audit, randomness
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.wrapping import Method, wrap, wrap_input
from tp_layers.kernels.runtime.group import Group


class Region:
    """What the layers of one list of blocks know about the call that is running."""

    def __init__(self, name: str, group: Group, seeds_dropout: bool) -> None:
        self.name, self.group, self.seeds_dropout = name, group, seeds_dropout
        self.allowed = False  # within a call of the list's owner
        self.leading: tuple[int, ...] | None = None  # (batch, sequence), if the tokens are sharded
        self.unfinished = False

    def as_shard(self, rows: Tensor) -> Tensor:
        assert self.leading is not None
        ones = (1,) * (len(self.leading) - 1)
        return audit.mark(rows.view(*ones, *rows.shape), Kind.TOKENS)

    def install(self, owner: nn.Module, blocks: list[nn.Module]) -> None:
        wrap_input(blocks[0], self._first_block)
        wrap_input(blocks[-1], self._last_block)
        wrap(owner, self._owner)

    def _first_block(self, call: Callable[[Tensor], Any], block: nn.Module, x: Tensor) -> Any:
        # A decoding step has too few tokens to pay for two collectives in place of one.
        if not self.allowed or x.dim() < 2 or x.shape[-2] == 1:
            return call(x)
        if self.leading is not None and self.leading != tuple(x.shape[:-1]):
            raise self._refusal("one forward pass runs it on inputs of two shapes")
        self.leading, self.unfinished = tuple(x.shape[:-1]), True
        self._seed(True, block, x)
        return call(self._split(x))

    def _last_block(self, call: Callable[[Tensor], Any], block: nn.Module, x: Tensor) -> Any:
        output = call(x)
        if self.leading is None or not self.unfinished:
            return output
        if not isinstance(output, Tensor | tuple):
            raise self._refusal(f"its blocks return a {type(output).__name__}")
        self._seed(False, block, x)
        self.unfinished = False
        if isinstance(output, Tensor):
            return self._gather(output)
        return self._gather(output[0]), *output[1:]

    def _owner(self, inner: Method, owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.allowed, self.leading = not _wants_hidden_states(owner, kwargs), None
        self.unfinished = False
        try:
            output = inner(owner, *args, **kwargs)
            if self.unfinished:
                raise self._refusal("this forward pass skipped its last block")
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                self._restore_in_backward(output)
            return output
        finally:
            self._reset()

    def _restore_in_backward(self, output: Any) -> None:
        """Activation checkpointing runs blocks again, perhaps after calls with other lengths."""
        allowed, leading = self.allowed, self.leading

        def restore(grad: Tensor) -> None:
            self.allowed, self.leading, self.unfinished = allowed, leading, leading is not None
            Variable._execution_engine.queue_callback(self._reset)

        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
                leaf.register_hook(restore)

    def _reset(self) -> None:
        self.allowed, self.leading, self.unfinished = False, None, False

    @audit.unwatched
    def _split(self, whole: Tensor) -> Tensor:
        return self.as_shard(split_tokens(whole.flatten(0, -2), self.group))

    @audit.unwatched
    def _gather(self, shard: Tensor) -> Tensor:
        assert self.leading is not None
        rows = gather_tokens(shard.flatten(0, -2), self.group, math.prod(self.leading))
        return rows.view(*self.leading, shard.shape[-1])

    def _seed(self, own: bool, block: nn.Module, x: Tensor) -> None:
        if self.seeds_dropout and block.training:
            randomness.use_seed(own, self.group.rank, x.device)

    def _refusal(self, reason: str) -> ValueError:
        return audit.refusal(self.name, f"{reason}; pass sequence_parallel=False")


def _wants_hidden_states(owner: nn.Module, kwargs: dict[str, Any]) -> bool:
    """transformers then returns every block's output, so they must be whole."""
    default = getattr(getattr(owner, "config", None), "output_hidden_states", False)
    return bool(kwargs.get("output_hidden_states") or default)
