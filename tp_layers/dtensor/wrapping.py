"""Changing what one module does.

The module moves to a subclass of the same name, whose `forward` runs the module's wrappers. Unlike
hooks, these see direct calls of `forward`, which peft makes, and run inside FSDP's hooks. Unlike an
instance's `forward`, they survive transformers, which resets that in `train()` and `eval()`.

A wrapper holds no module, so a deep copy runs on itself.
"""

import copyreg
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

Method = Callable[..., Any]  # unbound: its first argument is the module
Wrapper = Callable[..., Any]  # takes the Method that it wraps, and then that one's arguments


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    """`module.forward(*args)` becomes `wrapper(inner, module, *args)`."""
    _move_to_subclass(module)
    vars(module)["_tp_wrappers"] = (*vars(module).get("_tp_wrappers", ()), wrapper)


def is_wrapped(module: nn.Module) -> bool:
    return "_tp_wrappers" in vars(module)


def replace_forward(module: nn.Module, forward: Method) -> None:
    """`forward` takes the place of the class's own, inside all wrappers."""
    _move_to_subclass(module)
    vars(module)["_tp_forward"] = forward


def own_forward(module: nn.Module) -> Method | None:
    """What `replace_forward` has given it."""
    return vars(module).get("_tp_forward")


def wrap_input(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """`forward` becomes `wrapper(call, module, x)`, where x is its first argument, and `call(y)`
    runs it with y in that place. A first argument that is no tensor bypasses the wrapper."""
    name = first_parameter(module)

    def with_input(inner: Method, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        def call(x: Any) -> Any:
            if args:
                return inner(self, x, *args[1:], **kwargs)
            return inner(self, **{**kwargs, name: x})

        first = args[0] if args else kwargs.get(name)
        if isinstance(first, Tensor):
            return wrapper(call, self, first)
        return inner(self, *args, **kwargs)

    wrap(module, with_input)


def wrap_method(module: nn.Module, name: str, wrapper: Wrapper) -> None:
    """As `wrap`, once, for a method other than `forward`."""
    inner = getattr(type(module), name)

    @functools.wraps(inner)
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, self, *args, **kwargs)

    setattr(module, name, MethodType(method, module))


def first_parameter(module: nn.Module) -> str:
    return [*inspect.signature(type(module).forward).parameters, ""][1]


def original_class(module: nn.Module) -> Any:
    return getattr(type(module), "_tp_original", type(module))


def has_foreign_wrapper(module: nn.Module) -> bool:
    """Whether someone has put code of their own around the module's `forward`."""
    forward = vars(module).get("forward")
    if forward is None or _replaces(forward, module):
        return False
    function = getattr(forward, "__func__", None)
    return function is not type(module).forward and not isinstance(function, _Assigned)


def _run(inner: Method, module: Any, args: Any, kwargs: Any) -> Any:
    for wrapper in module._tp_wrappers:
        inner = functools.partial(wrapper, inner)
    return inner(module, *args, **kwargs)


class _Assigned:
    """A `forward` that someone gave to one instance, inside that instance's wrappers."""

    def __init__(self, inner: Method) -> None:
        self.__wrapped__ = inner
        self.__name__ = "forward"

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self.__wrapped__, module, args, kwargs)


def _replaces(forward: Any, module: nn.Module) -> bool:
    """Whether an assigned `forward` stands in for the class's, as a hub kernel's does. Any other
    closes over the former `forward`, and reaches the wrappers through it."""
    if not isinstance(forward, MethodType) or not inspect.isfunction(forward.__func__):
        return False
    function = forward.__func__
    closes_over = set(function.__code__.co_freevars) - {"__class__"}
    return function is original_class(module).forward or not closes_over


def _move_to_subclass(module: nn.Module) -> None:
    if hasattr(type(module), "_tp_original"):
        return
    module.__class__ = _subclass(original_class(module))
    earlier = vars(module).get("forward")  # it knows nothing of the subclass
    if isinstance(earlier, MethodType) and earlier.__self__ is module:
        vars(module)["forward"] = MethodType(_Assigned(earlier.__func__), module)
    elif earlier is not None:
        inner = _Assigned(lambda self, /, *args, **kwargs: earlier(*args, **kwargs))
        vars(module)["forward"] = MethodType(inner, module)


@functools.cache
def _subclass(original: Any) -> Any:
    @functools.wraps(original.forward, updated=())  # `generate` reads the signature
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self._tp_forward or original.forward, self, args, kwargs)

    def set_attribute(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and _replaces(value, self):
            value = MethodType(_Assigned(value.__func__), self)
        original.__setattr__(self, name, value)

    members = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__setattr__": set_attribute,
        "forward": forward,
        "_tp_original": original,
        "_tp_forward": None,
        "_tp_wrappers": (),
    }
    metaclass: Any = type(original)
    return _metaclass(metaclass)(original.__name__, (original,), members)


@functools.cache
def _metaclass(base: Any) -> Any:
    class EqualToOriginal(base):
        """`if type(m) == nn.Linear` is how many programs pick what to initialize or decay."""

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is vars(cls).get("_tp_original", cls)

        __hash__ = type.__hash__  # FSDP's table of subclasses must tell the two apart

    copyreg.pickle(EqualToOriginal, _refuse_pickling)
    return EqualToOriginal


def _refuse_pickling(kind: type) -> Any:
    raise TypeError(
        f"a sharded {kind.__name__} cannot be pickled; save its state with "
        "torch.distributed.checkpoint or save_pretrained"
    )
