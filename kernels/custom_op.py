"""Makes a kernel a torch.library op, without making eager calls pay for the dispatcher.

    @custom_op("out")
    def all_reduce(input: Tensor, out: Tensor, group: str) -> None: ...

registers two overloads, and `all_reduce(x, y, name)` then takes one of three routes:

    usually                  the Python function itself, which saves the dispatcher's few µs
    when something watches   torch.ops.tp_layers.all_reduce.default(x, y, name), so that the
                             profiler, a dispatch mode or a tensor subclass sees one op
    under torch.compile      y.copy_(torch.ops.tp_layers.all_reduce.ordered(x, y, name)[0])

The last is for kernels that communicate, which are those with a `group` argument. The compiler may
reorder or drop independent ops, differently on each rank. It leaves ops with an ordered effect as
they are, but those may not write to their arguments. So `.ordered` fills new tensors and returns
them, and the compiler removes the copy.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import register_flop_formula

from tp_layers.kernels import torch_compat

_P = ParamSpec("_P")
_Result = TypeVar("_Result")

NOT_TRACEABLE = "torch.jit.trace cannot record our kernels; use torch.compile"

_library = torch.library.Library("tp_layers", "DEF")

# If torch has dropped one of these, eager calls go on working. Without the first two they all take
# the dispatcher, which is merely slower.
_active_modes = torch_compat.optional("active_dispatch_modes", lambda: 1)
_profiling = torch_compat.optional("profiler_enabled", lambda: True)
# The dispatch modes of selective activation checkpointing: the first pass, and the recomputation.
_SAVING = torch_compat.optional("SavingMode")
_REPLAYING = torch_compat.optional("ReplayingMode")
_missing = [  # of the names that compiled code needs
    torch_compat.dotted(name)
    for name in ("ORDERED_EFFECT", "register_effect", "SavingMode", "ReplayingMode")
    if torch_compat.optional(name) is None
]

# Any other type is a tensor subclass, which may have no memory of its own for a kernel to read.
_PLAIN = {Tensor, torch.nn.Parameter, type(None), bool, int, str, list, tuple}


def custom_op(
    *writes: str,
    updates: tuple[str, ...] = (),
    returns: Callable[..., Tensor | list[Tensor]] | None = None,
    flops: Callable[..., int] | None = None,
) -> Callable[[Callable[_P, _Result]], Callable[_P, _Result]]:
    """Registers `tp_layers::<name>` for a kernel that takes positional arguments.

    writes    the arguments that it fills. None of them is optional
    updates   those that it reads and fills; only fills, if it has an `accumulate` that is false
    returns   takes the kernel's arguments, and gives empty tensors like those that it returns
    flops     takes the kernel's arguments, with shapes in place of tensors
    """

    def register(kernel: Callable[_P, _Result]) -> Callable[_P, _Result]:
        parameters = inspect.signature(kernel).parameters
        outputs = [list(parameters).index(name) for name in (*writes, *updates)]
        kinds = [parameter.annotation for parameter in parameters.values()]
        tensors = [at for at, kind in enumerate(kinds) if kind in (Tensor, Tensor | None)]

        schema = torch.library.infer_schema(kernel, mutates_args=(*writes, *updates))
        op = compiled = _define(kernel.__name__, schema, kernel, returns or (lambda *args: None))
        for mode in filter(None, (_SAVING, _REPLAYING)) if outputs else ():
            torch.library.register_torch_dispatch(op, mode, _run_again, lib=_library)
        if "group" in parameters:
            compiled = _define_ordered(kernel, outputs, updates, returns)
        if flops is not None:
            register_flop_formula(op.overloadpacket)(lambda *args, out_shape=None: flops(*args))

        @functools.wraps(kernel)
        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args)
            if torch.jit.is_tracing():
                raise RuntimeError(NOT_TRACEABLE)
            for at in tensors:
                if (tensor := args[at]) is not None and tensor.is_neg():
                    return _with_signs_applied(call, args, outputs)
            if (
                _active_modes()
                or _profiling()
                or args[0].is_meta
                or not _PLAIN.issuperset(map(type, args))
            ):
                return op(*args)
            return kernel(*args)  # type: ignore[call-arg]

        return call  # type: ignore[return-value]

    return register


def _with_signs_applied(call: Callable[..., Any], args: tuple[Any, ...], outputs: list[int]) -> Any:
    """A view such as `z.conj().imag` has its sign in a flag, unseen by kernels that read memory."""
    resolved = [arg.resolve_neg() if isinstance(arg, Tensor) else arg for arg in args]
    result = call(*resolved)
    for at in outputs:
        if resolved[at] is not args[at]:
            args[at].copy_(resolved[at])
    return result


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # The kernels read memory by address, in the layout that eager code gave it.
    _library.define(
        name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
    )
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"tp_layers::{name}", fake, lib=_library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.tp_layers, packet), overload or "default")


def _define_ordered(
    kernel: Callable[..., Any],
    outputs: list[int],
    updates: tuple[str, ...],
    returns: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """The overload returns one list: what the kernel writes, then what it returns."""
    signature = inspect.signature(kernel)
    names, returns_one = list(signature.parameters), signature.return_annotation is Tensor

    def listed(result: Any) -> list[Tensor]:
        return [result] if returns_one else result or []

    def functional(*args: Any) -> list[Tensor]:
        given = dict(zip(names, args, strict=True))
        for at in outputs:
            given[names[at]] = args[at].new_empty(args[at].shape)
            if names[at] in updates and given.get("accumulate", True):
                given[names[at]].copy_(args[at])
        return [*(given[names[at]] for at in outputs), *listed(kernel(*given.values()))]

    def fake(*args: Any) -> list[Tensor]:
        if _missing:  # raised here, because the compiler swallows errors from the code it traces
            raise RuntimeError(
                f"torch.compile of tp-layers needs {', '.join(_missing)}, which torch "
                f"{torch.__version__} lacks. Run these layers eagerly, or upgrade tp-layers"
            )
        written = [args[at].new_empty(args[at].shape) for at in outputs]
        return written + listed(returns and returns(*args))

    arguments = torch.library.infer_schema(kernel, mutates_args=()).rpartition(" -> ")[0]
    op = _define(f"{kernel.__name__}.ordered", f"{arguments} -> Tensor[]", functional, fake)
    if not _missing:
        torch_compat.register_effect(_library, op.name(), torch_compat.ORDERED_EFFECT)
        torch.library.register_torch_dispatch(op, _SAVING, _always_save, lib=_library)

    def call(*args: Any) -> Any:
        results = op(*args)
        for index, at in enumerate(outputs):
            args[at].copy_(results[index])
        return results[-1] if returns_one else results[len(outputs) :]

    return call


def _run_again(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Selective checkpointing could replay what an op returned, but not what it wrote."""
    return op(*args, **kwargs)


def _always_save(mode: Any, *call: Any) -> Any:
    """Under activation checkpointing, the compiler cannot recompute an op that has an effect."""
    policy = mode.policy_fn
    mode.policy_fn = lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE
    try:
        return mode.__torch_dispatch__(*call)
    finally:
        mode.policy_fn = policy
