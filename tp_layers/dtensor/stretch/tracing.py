"""Reads what a block does to its tokens, by running its `forward` on a symbol.

A stretch can run a block that is, in this order:

    token-wise ops, an attention, token-wise ops, Columns, pointwise ops, a Row, token-wise ops

The attention is not looked into. Token-wise ops are norms, dropout and pointwise ops. A symbol
has nothing else, so any other block fails to run, and is left as it is.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tp_layers.dtensor import linear
from tp_layers.dtensor.wrapping import original_class, own_forward
from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed

_POINTWISE = {
    *(functional.silu, functional.gelu, functional.relu, functional.mish, functional.leaky_relu),
    *(torch.relu, torch.tanh, torch.sigmoid, torch.erf, torch.square, torch.pow, torch.clamp),
}

# The parts of a Program, by what has run before them.
START, ATTENDED, ON_FEATURES, REDUCED = range(4)


class UnknownBlock(Exception):
    pass


class Op(NamedTuple):
    function: Any  # or a module
    arguments: tuple[Any, ...]
    result: "Symbol"


@dataclass
class Program:
    input: Any = None
    ops: list[list[Op]] = field(default_factory=lambda: [[]])  # of each part
    attention: Any = None
    attention_arguments: Any = None  # (args, kwargs), with its input among them as a Symbol
    attention_input: Any = None
    attended: Any = None
    columns: dict[nn.Linear, "Symbol"] = field(default_factory=dict)  # with their outputs
    columns_input: Any = None
    row: Any = None
    row_input: Any = None
    reduced: Any = None
    output: Any = None

    @property
    def part(self) -> int:
        return len(self.ops) - 1


class Symbol:
    def __init__(self, program: Program, on_features: bool = False) -> None:
        self.program = program
        self.part = program.part
        self.on_features = on_features  # all tokens of this rank's features, and not the reverse

    @property
    def is_out_of_reach(self) -> bool:
        """What precedes the attention is computed by the stretch before, and not kept."""
        return self.part == START < self.program.part and self is not self.program.input

    def apply(self, function: Any, *arguments: Any) -> "Symbol":
        for argument in arguments:
            if not isinstance(argument, Symbol | int | float | str | None):
                raise UnknownBlock(f"it combines its tokens with a {type(argument).__name__}")
            if isinstance(argument, Symbol) and argument.on_features != self.on_features:
                raise UnknownBlock("it combines its MLP's features with its tokens")
            if isinstance(argument, Symbol) and argument.is_out_of_reach:
                raise UnknownBlock("its attention and its MLP share a norm")
        if self.on_features and self.program.part != ON_FEATURES:
            raise UnknownBlock("it uses its MLP's features twice")
        result = Symbol(self.program, self.on_features)
        self.program.ops[-1].append(Op(function, arguments, result))
        return result

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if function not in _POINTWISE or not isinstance(args[0], Symbol) or options.get("inplace"):
            raise UnknownBlock(f"it calls {getattr(function, '__name__', function)}")
        if any(isinstance(value, Symbol | Tensor) for value in options.values()):
            raise UnknownBlock(f"it gives {function.__name__} a tensor by name")
        return args[0].apply(functools.partial(function, **options), *args)

    def chunk(self, chunks: int, dim: int = 0) -> list["Symbol"]:
        if dim != -1:
            raise UnknownBlock("it cuts its tokens apart")
        parts = self.apply(Tensor.chunk, self, chunks, dim)
        return [parts.apply(operator.getitem, parts, index) for index in range(chunks)]

    def __getattr__(self, name: str) -> Any:
        raise UnknownBlock(f"it uses `{name}` of its hidden states")

    def __bool__(self) -> bool:
        raise UnknownBlock("it branches on its hidden states")


def _define(name: str) -> None:
    function = getattr(operator, name)
    setattr(Symbol, f"__{name}__", lambda self, other: self.apply(function, self, other))
    setattr(Symbol, f"__r{name}__", lambda self, other: self.apply(function, other, self))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _define(_name)


def is_column(module: nn.Module) -> bool:
    return own_forward(module) is linear.column_forward


def is_row(module: nn.Module) -> bool:
    return own_forward(module) is linear.row_forward


def is_norm(module: nn.Module) -> bool:
    is_simple = not torch_compat.children(module)
    return is_simple and type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def trace(
    block: nn.Module, attention: nn.Module, returns_tuple: int, call: Callable[[Any], Any]
) -> Program:
    """call(x) runs the block's own forward. Its attention returns a tuple of that length, or 0."""
    program = Program()
    program.input = Symbol(program)
    try:
        with contextlib.ExitStack() as stack:
            for module, record in _recorders(block, attention, returns_tuple, program):
                stack.enter_context(shadowed(module, forward=record))
            program.output = call(program.input)
    except (TypeError, ValueError, AttributeError) as error:
        raise UnknownBlock(f"its forward needs a real tensor ({error})") from None
    if not isinstance(program.output, Symbol) or program.output.part != REDUCED:
        raise UnknownBlock("it is not an attention and an MLP that return the hidden states")
    return program


def _recorders(
    parent: nn.Module, attention: nn.Module, returns_tuple: int, program: Program
) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    for module in parent.children():
        if module is attention:
            yield module, functools.partial(_attention, program, module, returns_tuple)
        elif is_column(module) or is_row(module):
            yield module, functools.partial(_column if is_column(module) else _row, program, module)
        elif is_norm(module) or type(module) is nn.Dropout:
            yield module, functools.partial(_token_wise, module)
        else:  # an MLP or an activation, whose own code is read
            assigned = getattr(vars(module).get("forward"), "__func__", None)
            forward = original_class(module).forward
            if getattr(assigned, "__wrapped__", assigned) not in (None, forward):
                raise UnknownBlock(f"its {type(module).__name__} has been given another forward")
            yield module, functools.partial(forward, module)
            yield from _recorders(module, attention, returns_tuple, program)


def _attention(
    program: Program, module: nn.Module, length: int, /, *args: Any, **kwargs: Any
) -> Any:
    symbols = [value for value in (*args, *kwargs.values()) if isinstance(value, Symbol)]
    if program.part != START or len(symbols) != 1:
        raise UnknownBlock("its attention does not come first, with one input")
    program.attention = module
    program.attention_arguments = args, kwargs
    program.attention_input = symbols[0]
    program.ops.append([])
    program.attended = Symbol(program)
    return (program.attended, *[object()] * (length - 1)) if length else program.attended


def _column(program: Program, module: Any, x: Symbol) -> Symbol:
    if program.part == ATTENDED and isinstance(x, Symbol) and x.part == ATTENDED:
        program.columns_input = x
        program.ops.append([])
    if program.part != ON_FEATURES or x is not program.columns_input:
        raise UnknownBlock("its MLP does not take one input that follows from its attention")
    return program.columns.setdefault(module, Symbol(program, on_features=True))


def _row(program: Program, module: Any, x: Symbol) -> Symbol:
    if program.part != ON_FEATURES or not isinstance(x, Symbol) or not x.on_features:
        raise UnknownBlock("its MLP does not end in one Row")
    program.row = module
    program.row_input = x
    program.ops.append([])
    program.reduced = Symbol(program)
    return program.reduced


def _token_wise(module: nn.Module, x: Symbol) -> Symbol:
    if isinstance(module, nn.Dropout) and not (module.training and module.p):
        return x
    if not isinstance(x, Symbol) or x.on_features:
        raise UnknownBlock(f"it has a {type(module).__name__} outside its residual stream")
    if isinstance(module, nn.Dropout) and x.program.part == START:
        raise UnknownBlock("it has dropout before its attention")
    return x.apply(module, x)
