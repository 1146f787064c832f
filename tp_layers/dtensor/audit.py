"""Refusing a model whose own code does to a shard what is only right on the whole.

A plan says nothing about the code between its layers. So the first call of each kind is watched:
our layers mark the shards that they return, and every torch function that touches one must pass
`audit_rules.py`. Later calls run unwatched, at no cost.
"""

import functools
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from tp_layers.dtensor import audit_heads, audit_sizes
from tp_layers.dtensor import audit_rules as rules
from tp_layers.dtensor.audit_rules import Kind, Layout
from tp_layers.dtensor.call import Calls, is_requested
from tp_layers.dtensor.containers import leaves, names_a_cache, tensors_in
from tp_layers.kernels import torch_compat
from tp_layers.kernels.comm.peers import shorten
from tp_layers.kernels.runtime.group import Group

_RULES = {
    Kind.TOKENS: rules.on_tokens,
    Kind.FEATURES: rules.on_features,
    Kind.HEADS: audit_heads.on_heads,
}

_running: "_Audit | None" = None


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(f"cannot shard {name or 'the model'}: {reason}")


def problem_in(error: Exception) -> str:
    """A refusal without its place and its cure."""
    text = str(error)
    return text.partition(": ")[2].rpartition("; ")[0] if text.startswith("cannot shard") else text


def mark(tensor: Tensor, kind: Kind, blocks: tuple[int, ...] = ()) -> Tensor:
    if _running is not None:
        _running.note(tensor, Layout(kind, tuple(tensor.shape), blocks))
    return tensor


def kind_of(tensor: Tensor) -> Kind | None:
    found = None if _running is None else _running.find(tensor)
    return None if found is None else found[0].kind


def is_watching() -> bool:
    return _running is not None


def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """For our own code, which communicates where the rules would object."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _running is None:
            return function(*args, **kwargs)
        with torch_compat.DisableTorchFunction():
            return function(*args, **kwargs)

    return call


class Auditor:
    """Watches the first call of each kind to one model. A rehearsal has no `group`."""

    def __init__(self, group: Group | None, calls: Calls, head_sizes: set[int]) -> None:
        self.group = group
        self.calls = calls
        self.head_sizes = tuple(head_sizes)  # with those that the calls have shown
        self.passed: set[object] = set()

    def run(
        self, model: nn.Module, arguments: dict[str, Any], mode: object, forward: Callable[[], Any]
    ) -> Any:
        global _running
        if torch.compiler.is_compiling():
            _warn_if_never_watched(self)
            return forward()
        # Calls of one kind take one path: decoding, for example, has dimensions of size 1.
        given = leaves(arguments, names_a_cache)
        sizes = tuple((at, *(n == 1 for n in x.shape)) for at, x in given if isinstance(x, Tensor))
        flags = tuple(at for at, value in given if value is True)
        wholes = is_requested("output_hidden_states", model, arguments)
        kind = mode, model.training, torch.is_grad_enabled(), sizes, flags, wholes
        if kind in self.passed or _running is not None:
            return forward()
        try:
            _running = _Audit(model, self)
            output = _running.run(forward)
        finally:
            _running = None
        self.passed.add(kind)
        return output


@torch.compiler.assume_constant_result
def _warn_if_never_watched(auditor: Auditor) -> bool:
    if not auditor.passed:
        warnings.warn(
            "tp-layers: compiled code cannot be checked against the plan; call the model once "
            "before compiling it",
            stacklevel=1,
        )
    return True


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, tuple | list):
            found += _tensors(value)
        elif type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            found += [] if torch_compat.is_functorch_wrapped(value) else [value]  # no storage
    return found


def _place(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class _Audit(TorchFunctionMode):
    def __init__(self, model: nn.Module, auditor: Auditor) -> None:
        super().__init__()
        self.model = model
        self.auditor = auditor
        self.names = [type(model).__name__]  # of the modules that are running, outermost first
        # By memory, because autograd functions and checkpoints hand on aliases that no mode sees.
        self.marks: weakref.WeakKeyDictionary[Any, dict[object, tuple[Layout, str]]]
        self.marks = weakref.WeakKeyDictionary()
        # Values for this rank's heads are right only if the code has picked them by the rank.
        self.doubt: str | None = None
        self.doubted_values = 0  # a checksum

    def note(self, tensor: Tensor, layout: Layout) -> None:
        marks = self.marks.setdefault(tensor.untyped_storage(), {})
        marks[_place(tensor)] = layout, self.names[-1]

    def find(self, tensor: Tensor) -> tuple[Layout, str] | None:
        return self.marks.get(tensor.untyped_storage(), {}).get(_place(tensor))

    def run(self, call: Callable[[], Any]) -> Any:
        def enter(name: str, *_: object) -> None:
            self.names.append(name)

        def leave(*_: object) -> None:
            self.names.pop()

        hooks = []
        for name, module in list(self.model.named_modules())[1:]:
            hooks.append(module.register_forward_pre_hook(functools.partial(enter, name)))
            hooks.append(module.register_forward_hook(leave))
        try:
            with torch.compiler.set_stance("force_eager"), self:
                output = call()
        finally:
            for hook in hooks:
                hook.remove()
        for tensor in _tensors(tensors_in(output)):
            layout, name = self.find(tensor) or (None, "")
            is_cache = layout and layout.kind in (Kind.HEADS, Kind.PROVEN) and tensor.dim() == 4
            if layout and not is_cache:
                raise self.refusal(name, "the model returns its result, with", layout)
        self.check_attributes()
        self.settle_doubt()
        return output

    def check_attributes(self) -> None:
        """What a module keeps, the program may put into a loss."""
        for name, module in self.model.named_modules():
            public = {key: value for key, value in vars(module).items() if key[0] != "_"}
            for path, leaf in leaves(public, names_a_cache):
                found = self.find(leaf) if _tensors([leaf]) and leaf.requires_grad else None
                if found is not None and found[0].kind != Kind.SUMMED:
                    raise self.refusal(name, f"it keeps `{path}`, which has", found[0])

    def add_doubt(self, problem: str, layout: Layout, values: bytes = b"") -> None:
        if self.auditor.group is None:
            raise self.refusal(self.names[-1], problem, layout)
        self.doubt = self.doubt or str(self.refusal(self.names[-1], problem, layout))
        self.doubted_values = zlib.crc32(values, self.doubted_values)

    def settle_doubt(self) -> None:
        if self.auditor.group is None:
            return
        own = [self.doubt and shorten(self.doubt), self.doubted_values]
        wire = self.auditor.group.communicator.wire
        doubts, checksums = zip(*wire.exchange("checking the model's code", own), strict=True)
        if any(doubts) and len(set(checksums)) == 1:
            raise ValueError(next(filter(None, doubts)))

    def local_size(self, x: Tensor, layout: Layout, size: Any, dim: int | None) -> Any:
        """What `x.shape` or `x.size(dim)` gave, with the sharded dimension's size marked."""
        sharded = {Kind.TOKENS: -2, Kind.FEATURES: -1}.get(layout.kind)
        if layout.heads is not None:
            sharded = layout.heads.dim
        if sharded is None or x.dim() < -sharded:
            return size

        def misused(name: str) -> None:
            problem = f"`{name}` computes with the size of a tensor that has"
            if _running is self and layout.kind == Kind.TOKENS:
                raise self.refusal(self.names[-1], problem, layout)
            if _running is self:
                self.add_doubt(problem, layout)

        sizes: list[int] = list(x.shape)
        sizes[sharded] = audit_sizes.LocalSize(sizes[sharded], misused)
        return torch.Size(sizes) if dim is None else sizes[dim]

    def refusal(self, name: str, problem: str, layout: Layout) -> ValueError:
        if layout.kind in (Kind.FEATURES, Kind.HEADS, Kind.PROVEN):
            cure = (
                "pass a `plan=` with 'colwise_gather_output' before it and 'rowwise_split_input' "
                "after it, or one without those layers; `analyse(model)` shows the present one"
            )
        else:
            cure = "pass sequence_parallel=False, or change the plan"
        return refusal(name, f"{problem} {layout.kind.value}; {cure}")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", str(func))
        name = (getattr(func.__self__, "__name__", name) if name == "__get__" else name).strip("_")
        audit_sizes.check_arguments(name, [*args, *kwargs.values()])
        operands = _tensors(args[:1] if name in rules.FIRST_ONLY else [*args, *kwargs.values()])
        marked = [(x, found[0]) for x in operands if (found := self.find(x))]
        if not marked or name.startswith("new_"):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "mixed torch.Tensor and DTensor" not in str(error):
                    raise
                problem = f"`{name}` computes with another module's parameter"
                cure = "call that module, or take the parameter's `.full_tensor()`"
                raise refusal(self.names[-1], f"{problem}; {cure}") from error
        x, layout = min(marked, key=lambda pair: _precedence(pair[1]))
        try:
            result = func(*args, **kwargs)
            if name in ("shape", "size"):
                return self.local_size(x, layout, result, [*args[1:], kwargs.get("dim")][0])
            if results := _tensors([args[0] if name == "setitem" else result]):
                call = rules.Call(func, name, args, kwargs, results)
                after = self.check(call, x, layout, operands)
                for tensor in results:
                    self.note(tensor, after)
                if layout.kind == Kind.FEATURES and after.kind == Kind.HEADS:
                    sizes = {*self.auditor.head_sizes, results[0].shape[-1]}
                    self.auditor.head_sizes = tuple(sorted(sizes))
        except rules.Unsound as error:
            raise self.refusal(self.names[-1], f"`{name}` {error} and gets", layout) from None
        except (RuntimeError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self.refusal(self.names[-1], f"`{name}` fails ({error}) on", layout) from error
        return result

    def check(self, call: rules.Call, x: Tensor, layout: Layout, operands: list[Tensor]) -> Layout:
        kinds = {id(t): found[0].kind for t in operands if (found := self.find(t))}
        others = [t for t in operands if id(t) not in kinds]
        if Kind.STAND_IN in kinds.values():
            if self.find(call.results[0]) is None:  # `to` and `detach` may return the same memory
                raise rules.Unsound("reads values")
            return layout
        if layout.kind == Kind.PROVEN:
            return layout
        if layout.kind == Kind.SUMMED:
            if any(t.dim() > 1 for t in others):
                raise rules.Unsound("works on a tensor that is whole on every rank")
            return layout
        weights = [t for t in (*call.args, *call.kwargs.values()) if isinstance(t, DTensor)]
        if torch.is_grad_enabled() and any(t.requires_grad for t in others + weights):
            raise rules.Unsound("needs the whole gradient of a replicated tensor")
        if layout.kind == Kind.TOKENS and any(t.shape[:-1].numel() > 1 for t in others):
            raise rules.Unsound("takes a tensor with all tokens")
        if (
            call.name in rules.DROPOUTS
            and not self.auditor.calls.seeds_dropout
            and call.results[0] is not x
        ):
            warnings.warn(
                f"tp-layers: {self.names[-1]} draws the same mask on every rank's shard; keep its "
                "rate in an nn.Dropout or in an attribute named `dropout`",
                stacklevel=1,
            )
        for tensor in _per_shard(call, x, layout, others):
            values = tensor.detach().flatten().contiguous().view(torch.uint8).cpu().numpy()
            problem = f"`{call.name}` takes the same values on every rank, one for each of"
            self.add_doubt(problem, layout, values.tobytes())
        return _RULES[layout.kind](call, x, layout)


def _precedence(layout: Layout) -> tuple[bool, ...]:
    """Of several shards in one call, the first by this decides the rule."""
    return layout.kind != Kind.PROVEN, layout.kind == Kind.SUMMED, not layout.heads


def _per_shard(call: rules.Call, x: Tensor, layout: Layout, others: list[Tensor]) -> list[Tensor]:
    """The replicated operands whose values differ from head to head, or from feature to feature."""
    if layout.kind == Kind.FEATURES:
        layout = layout._replace(heads=rules.Heads(-1, x.shape[-1]))
    return audit_heads.per_head(call, x, layout, others)
