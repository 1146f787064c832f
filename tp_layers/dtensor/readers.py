"""Guessing from a module's code which of its children's parameters it reads for itself.

`F.conv1d(x, self.conv.weight)` never calls `conv`, so `conv` cannot unwrap that DTensor. The code
is read, and not run, since such a line often serves only decoding, or only a GPU.
"""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from tp_layers.kernels import torch_compat

_NO_VALUES = ("dtype", "device", "shape", "size", "requires_grad")


def may_read(module: nn.Module) -> list[str]:
    """The children that its code hands on, and those at any depth whose parameters it names."""
    if isinstance(module, nn.MultiheadAttention):
        return ["out_proj"]
    chains = _chains_of(module)
    names = {name for chain in chains for name in chain}
    found = []
    for short, child in module.named_children():
        is_handed_on = (short,) in chains and not torch_compat.children(child)
        if is_handed_on or isinstance(child, nn.ParameterList | nn.ParameterDict):
            found.append(short)
        elif short in names:
            inside = child.named_modules(prefix=short)
            found += [at for at, each in inside if names & set(torch_compat.parameters(each))]
    return found


def reads_weight(parent: nn.Module, short: str) -> bool:
    """Whether its code takes the values of `self.<short>.weight`."""
    if isinstance(parent, nn.MultiheadAttention):
        return True
    for chain in _chains_of(parent):
        if chain[:2] == (short, "weight") and (len(chain) == 2 or chain[2] not in _NO_VALUES):
            return True
    return False


def _chains_of(module: Any) -> set[tuple[str, ...]]:
    return _chains(module.__class__)


@functools.cache
def _chains(kind: type) -> set[tuple[str, ...]]:
    """Each `x.a.b.c` in the class's methods, as (a, b, c), and `x.a()` as (a, "()").

    Its setting up is left out.
    """
    found = set()
    for base in kind.__mro__:
        if base.__module__.startswith(("torch.", "transformers.modeling_utils", "peft.")):
            break
        for name, member in vars(base).items():
            if inspect.isfunction(member) and "init" not in name and "reset" not in name:
                found |= set(_chains_in(inspect.unwrap(member).__code__))
    return found


def _chains_in(code: CodeType) -> Iterator[tuple[str, ...]]:
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
            is_called = instruction.opname == "LOAD_METHOD" or "NULL" in instruction.argrepr
            chain += ["()"] * is_called
        elif chain and instruction.opname != "EXTENDED_ARG":
            yield tuple(chain)
            chain = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains_in(constant)
