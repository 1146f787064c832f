"""Sequence parallelism over a model's list of blocks.

The first block's input [batch, sequence, hidden] is read as batch × sequence tokens, and each rank
keeps a run of them, as [1, its tokens, hidden]. The last block's output is gathered again. Runs
of tokens suit any length, and unlike slices of dimension 1 they gather without a transpose.
"""

import functools
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from tp_layers.collectives import gather_tokens, split_tokens
from tp_layers.dtensor import audit, randomness
from tp_layers.dtensor.audit_rules import Kind
from tp_layers.dtensor.call import Calls, is_requested
from tp_layers.dtensor.lazy_sum import LazySum
from tp_layers.dtensor.wrapping import Method, first_parameter, wrap
from tp_layers.kernels.runtime.group import Group


class Region:
    """One list of blocks. Its state is in the running Call."""

    def __init__(self, name: str, calls: Calls, group: Group) -> None:
        self.name = name
        self.calls = calls
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # as the layers that refer to it are

    @property
    def leading(self) -> tuple[int, ...] | None:
        """(batch, sequence), while the tokens are sharded."""
        call = self.calls.current
        return None if call is None else call.leading.get(self.name)

    def as_shard(self, rows: Tensor) -> Tensor:
        assert self.leading is not None
        ones = (1,) * (len(self.leading) - 1)
        return audit.mark(rows.view(*ones, *rows.shape), Kind.TOKENS)

    def install(self, blocks: list[nn.Module]) -> None:
        """With hooks, since these stay outside transformers' checkpoint of a block's `forward`."""
        split = functools.partial(self._before_first, first_parameter(blocks[0]))
        blocks[0].register_forward_pre_hook(split, with_kwargs=True)
        blocks[-1].register_forward_hook(self._after_last, prepend=True)
        # The compiler would reuse a middle block's graph for these two, unless more than their
        # hooks sets them apart.
        for block in (blocks[0], blocks[-1]):
            wrap(block, lambda inner, /, *args, **kwargs: inner(*args, **kwargs))

    def _before_first(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> Any:
        call = self.calls.current
        x = args[0] if args else kwargs.get(name)
        if call is None or self.name not in call.leading or not isinstance(x, Tensor):
            return None
        # A decoding step has too few tokens to pay for two collectives in place of one.
        if x.dim() < 2 or x.shape[-2] == 1:
            return None
        if self.leading is not None and self.leading != tuple(x.shape[:-1]):
            raise self.refusal("one forward pass runs it on inputs of two shapes")
        call.leading[self.name] = tuple(x.shape[:-1])
        call.unfinished[self.name] = True
        self._seed(True, block, x)
        if args:
            return (self._split(x), *args[1:]), kwargs
        return args, {**kwargs, name: self._split(x)}

    def _after_last(self, block: nn.Module, args: Any, output: Any) -> Any:
        call = self.calls.current
        if call is None or not call.unfinished.get(self.name):
            return None
        if not isinstance(output, Tensor | tuple):
            raise self.refusal(f"its blocks return a {type(output).__name__}")
        call.unfinished[self.name] = False
        shard = output if isinstance(output, Tensor) else output[0]
        self._seed(False, block, shard)
        whole = self._gather(shard)
        return whole if isinstance(output, Tensor) else (whole, *output[1:])

    @audit.unwatched
    def _split(self, whole: Tensor) -> Tensor:
        if isinstance(whole, LazySum) and whole.value is None:
            return whole.scattered()
        return self.as_shard(split_tokens(whole.flatten(0, -2), self.group))

    @audit.unwatched
    def _gather(self, shard: Tensor) -> Tensor:
        assert self.leading is not None
        call: Any = self.calls.current
        route = None if torch.compiler.is_compiling() else call.routes.get(self.name)
        rows = None if route is None else route.take(self, shard)
        if rows is None:
            rows = gather_tokens(shard.flatten(0, -2), self.group, math.prod(self.leading))
        return rows.view(*self.leading, shard.shape[-1])

    def _seed(self, own: bool, block: nn.Module, x: Tensor) -> None:
        if self.calls.seeds_dropout and block.training:
            randomness.use_seed(own, self.group.rank, x.device)

    def refusal(self, reason: str) -> ValueError:
        return audit.refusal(self.name, f"{reason}; pass sequence_parallel=False")


def open_in(owner: nn.Module, regions: list[Region], calls: Calls) -> None:
    """Each call of the module that runs these lists of blocks may shard their tokens."""

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        outer = calls.current
        assert outer is not None
        # transformers' hidden states are every block's output, so they must be whole.
        if outer.whole_tokens or is_requested("output_hidden_states", self, kwargs):
            return inner(self, *args, **kwargs)
        call = outer.part([region.name for region in regions])
        call.whole_router_logits = is_requested("output_router_logits", self, kwargs)
        output = calls.run(call, lambda: inner(self, *args, **kwargs))
        for region in regions:
            if call.unfinished.get(region.name):
                raise region.refusal("this forward pass skipped its last block")
        return output

    wrap(owner, forward)
