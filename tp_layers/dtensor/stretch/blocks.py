"""The `forward` of a list's blocks, whose stretches reach from one attention to the next."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tp_layers.dtensor import audit
from tp_layers.dtensor.call import Call, Calls, is_requested
from tp_layers.dtensor.layer import layer_of
from tp_layers.dtensor.lazy_sum import LazySum
from tp_layers.dtensor.plan import child_of, parent_of
from tp_layers.dtensor.sequence import Region
from tp_layers.dtensor.stretch import steps
from tp_layers.dtensor.stretch.block import Block, Projected
from tp_layers.dtensor.stretch.route import BlockList, Route
from tp_layers.dtensor.stretch.steps import Stretch
from tp_layers.dtensor.stretch.tracing import ATTENDED, ON_FEATURES, REDUCED, START, Program, Symbol
from tp_layers.dtensor.wrapping import Method, original_class, replace_forward, wrap
from tp_layers.kernels import torch_compat
from tp_layers.kernels.log import say_once
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import choice, stretch
from tp_layers.schedule.choice import Pipelining
from tp_layers.schedule.chunks import Chunks, Joiner
from tp_layers.schedule.stretch import Move

_ALONE = "the block is called by itself"
_WATCHED = "this call is checked against the plan"


def pipeline_blocks(
    root: nn.Module, name: str, region: Region | None, calls: Calls, group: Group
) -> None:
    blocks = BlockList(name, region, calls, group)
    for short, module in root.get_submodule(name).named_children():
        vars(module)["_tp_block"] = Block(child_of(name, short), blocks)
        replace_forward(module, _block_forward)
    owner = root.get_submodule(parent_of(name))
    short = name.rpartition(".")[2]
    is_known = original_class(owner).forward.__module__.startswith("transformers.models.")

    def forward(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = None if torch.compiler.is_compiling() else calls.current
        if call is None:
            return inner(self, *args, **kwargs)
        may_cross = is_known and not is_requested("output_hidden_states", self, kwargs)
        before = call.routes
        try:
            call.routes = before | {name: Route(blocks, self, short, may_cross)}
            return inner(self, *args, **kwargs)
        finally:
            call.routes = before

    wrap(owner, forward)


def _block_forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original_class(module).forward(module, *args, **kwargs)
    block: Block = module._tp_block
    call = block.blocks.calls.current
    x = args[0] if args else kwargs.get("hidden_states")

    def as_it_is() -> Any:
        given = (x.taken(), *args[1:]) if isinstance(x, LazySum) and args else args
        return original_class(module).forward(module, *given, **kwargs)

    if call is None or not isinstance(x, Tensor) or x.dim() < 2:
        return as_it_is()
    if audit.is_watching():
        call.stretches[block.name] = _WATCHED
        return block.watch(module, as_it_is)
    run = _Run(block.blocks, call, x, args, kwargs)
    pipelining, program = run.choose(module)
    if isinstance(pipelining, str) or program is None:
        output = as_it_is()
    else:
        output = run.block(module, program, pipelining)
    if not torch_compat.in_backward() and torch.is_grad_enabled():
        _report(block.blocks, pipelining)
    return output


def _report(blocks: BlockList, pipelining: Pipelining | str) -> None:
    how = choice.describe_stretch(pipelining)
    if isinstance(pipelining, str):
        how += f". Its linear layers have {choice.describe_layers(blocks.group)}"
    say_once(f"across layers, {blocks.name or 'the model'}: {how}")


class _Run:
    """One call of one block."""

    def __init__(self, blocks: BlockList, call: Call, x: Tensor, args: Any, kwargs: Any) -> None:
        self.blocks = blocks
        self.call = call
        self.x = x
        self.args = args
        self.kwargs = kwargs
        terms = x.terms if isinstance(x, LazySum) else x
        self.like = terms.new_empty(()).expand(x.shape) if terms is not x else x
        self.is_sharded = blocks.leading is not None
        self.rows = math.prod(blocks.leading or x.shape[:-1])
        self.route: Route | None = call.routes.get(blocks.name)

    def choose(self, module: Any) -> tuple[Pipelining | str, Program | None]:
        block: Block = module._tp_block
        earlier = self.call.stretches.get(block.name) if torch_compat.in_backward() else None
        if isinstance(earlier, str):
            return earlier, None
        if earlier is not None:
            return earlier, block.trace(module, self.args, self.kwargs)
        reason = self.route.why_no_stretch(self.like, self.rows) if self.route else _ALONE
        given = self.like, self.rows, self.is_sharded, self.args, self.kwargs
        chosen = block.choose(module, *given) if reason is None else (reason, None)
        self.call.stretches[block.name] = chosen[0]
        return chosen

    def block(self, module: Any, program: Program, pipelining: Pipelining) -> Tensor:
        block: Block = module._tp_block
        route = self.route if self.route and self.route.is_open(module) else None
        x, projected = self._projected(module, program, pipelining, route)
        _seed(block.columns(module)[0], True, x)
        attended = block.attend(module, program, *projected)
        del projected

        stretch = self._stretch(module, pipelining)
        stretch.give(program.input, x)
        self._add_row(stretch, block.row(module), program.attended, program, ATTENDED)
        stretch.load(program.columns_input)
        columns = list(program.columns)
        _seed(columns[0], True, x)
        linear = steps.columns(columns, self.like, self.is_sharded)
        stretch.steps.append(linear)
        stretch.store(*program.columns.values(), sizes=[len(w) for w in linear.weights])
        stretch.add_ops(program.ops[ON_FEATURES], x.dtype)
        stretch.load(program.row_input)
        self._add_row(stretch, program.row, program.reduced, program, REDUCED)
        return self._run_onwards(module, stretch, attended, program.output, pipelining, route)

    def _projected(
        self, module: Any, program: Program, pipelining: Pipelining, route: Route | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor | None]]:
        """The block's input, and what its attention starts from."""
        x = self.x
        if isinstance(x, LazySum) and x.value is None:
            stretch = self._stretch(module, pipelining)
            stretch.steps.append(Move.SUM)
            stretch.store(program.input)
            return self._run_into(module, program, stretch, x.terms, pipelining)
        x = x.taken() if isinstance(x, LazySum) else x
        projected = None if route is None else route.take(module, x)
        if projected is not None:
            return x, projected
        values = {program.input: x}
        for function, arguments, result in program.ops[START]:
            values[result] = function(
                *(values[a] if isinstance(a, Symbol) else a for a in arguments)
            )
        return x, (values[program.attention_input], None)

    def _add_row(
        self, stretch: Stretch, module: Any, result: Symbol, program: Program, part: int
    ) -> None:
        linear = steps.row(module, self.like, self.is_sharded)
        _seed(module, self.is_sharded, self.like)
        stretch.steps.append(linear)
        stretch.store(result)
        stretch.add_ops(program.ops[part], linear.weights[0].dtype)

    def _run_onwards(
        self,
        module: Any,
        stretch: Stretch,
        input: Tensor,
        output: Symbol,
        pipelining: Pipelining,
        route: Route | None,
    ) -> Tensor:
        """Runs the stretch as far beyond its block as it may go. Returns that block's output."""
        following = None
        if route is not None:
            following = [*route.modules, None][route.modules.index(module) + 1]
        if route is not None and following is not None and route.is_open(following):
            chosen, program = self.choose(following)
            if program is not None and not isinstance(chosen, str):
                stretch.load(output)
                stretch.store(program.input)
                x, projected = self._run_into(following, program, stretch, input, pipelining)
                route.leave(following, x, projected)
                return x
        joiner = Joiner(stretch.chunks)
        gathers = route is not None and following is None and self.is_sharded
        if gathers:
            stretch.load(output)
            stretch.steps += [Move.GATHER, joiner]
        stretch.keep(output)
        _run(stretch, input, pipelining)
        x = stretch.joined(output)
        if route is not None and gathers:
            route.leave(self.blocks.region, x, joiner.whole)
        return x

    def _run_into(
        self, module: Any, program: Program, stretch: Stretch, input: Tensor, pipelining: Pipelining
    ) -> tuple[Tensor, Projected]:
        """Ends the stretch with the q, k and v of `module`, whose input it has stored."""
        joiner = Joiner(stretch.chunks)
        stretch.add_ops(program.ops[START], self.like.dtype)
        stretch.load(program.attention_input)
        columns = steps.columns(module._tp_block.columns(module), self.like, self.is_sharded)
        stretch.steps += [columns, joiner]
        stretch.keep(program.input)
        stretch.keep(program.attention_input)
        _run(stretch, input, pipelining)
        projected = Projected(stretch.joined(program.attention_input), joiner.whole)
        return stretch.joined(program.input), projected

    def _stretch(self, module: Any, pipelining: Pipelining) -> Stretch:
        group = layer_of(module._tp_block.row(module)).group
        shares = group.shares(self.rows) if self.is_sharded else [self.rows]
        return Stretch(Chunks(group, shares, pipelining.chunks), self.like)


def _run(steps: Stretch, whole: Tensor, pipelining: Pipelining) -> None:
    stretch.run(steps.chunks, steps.chunks.of_whole(whole), steps.steps, pipelining.deferral)
    steps.steps.clear()


def _seed(linear: nn.Module, sharded: bool, x: Tensor) -> None:
    """As that layer's own forward would."""
    layer_of(linear).seed_for(sharded, linear, x)
