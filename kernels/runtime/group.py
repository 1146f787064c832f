"""A process group and the options to use on it, as a plain value.

Unlike a ProcessGroup, a Group can be copied with a module and traced by torch.compile, and its
name can be an argument of a custom op. All Groups of one ProcessGroup share one Communicator.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tp_layers.kernels import framework, settings, torch_compat
from tp_layers.kernels.backends.registry import backend_named
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.pending import Pending
from tp_layers.kernels.comm.rounds import split_sizes
from tp_layers.kernels.errors import CommunicationError
from tp_layers.kernels.runtime.communicator import Communicator, Work
from tp_layers.kernels.runtime.request import Request, request_for

_Error = TypeVar("_Error", bound=Exception)
_Result = TypeVar("_Result")
_Options = tuple[str | None, int | None, str | None]  # backend, chunks, compress


@dataclass(frozen=True)
class Group:
    name: str
    rank: int
    size: int
    backend: str | None = None
    chunks: int | None = None
    compress: str | None = None

    def shares(self, total: int) -> list[int]:
        """Each rank's part of `total`."""
        return split_sizes(total, self.size)

    def own(self, total: int) -> slice:
        shares = self.shares(total)
        start = sum(shares[: self.rank])
        return slice(start, start + shares[self.rank])

    def run(
        self,
        op: Op,
        like: Tensor,
        splits: Sequence[int],
        width: int,
        work: Work[_Result],
        *operands: Tensor | None,
        features: int = 0,
        details: str = "",
    ) -> _Result:
        """Returns work(backend, call, *operands). `like` has the dtype and device of what travels.

        Tuning repeats a matmul's work on other operands, so they must be all of its tensors.
        """
        request = self._request(op, like, splits, width, features, details)
        return _entry(self.name)[1].run(request, work, operands)

    def start(
        self,
        op: Op,
        like: Tensor,
        splits: Sequence[int],
        width: int,
        work: Work[Pending[_Result]],
        *operands: Tensor | None,
        features: int = 0,
        details: str = "",
        is_scheduled: bool = False,
    ) -> Pending[_Result]:
        """`run`, for work that starts a transfer. Other calls may come before its wait.

        Dropping the Pending fails the group, and open transfers share the workspace. Neither holds
        for one that `is_scheduled`: the next call waits for it if it was dropped, and the schedule
        bounds its memory. The workspace would let only one large transfer be open.
        """
        request = self._request(op, like, splits, width, features, details)
        return _entry(self.name)[1].start(request, work, operands, is_scheduled)

    def consult(self, like: Tensor, topic: str, ask: Callable[[Any], _Result]) -> _Result:
        """Returns ask(transport), which may use the wire. All ranks call this together."""
        splits = [0] * self.size
        return self.run(Op.CONSULT, like, splits, 1, lambda backend, _: ask(backend), details=topic)

    def refuse(self, error: _Error) -> _Error:
        """Tells the peers that this rank drops the coming call. Returns `error`, to be raised."""
        if not torch.compiler.is_compiling():
            self.communicator.refuse(error)
        return error

    def _request(
        self, op: Op, like: Tensor, splits: Sequence[int], width: int, features: int, details: str
    ) -> Request:
        chunks = self.chunks
        compress = self.compress
        forced = self.backend
        try:
            if settings.any_for_calls():
                chunks = chunks or settings.chunks()
                compress = compress or settings.compress()
                forced = forced or settings.backend()
            options = chunks, compress, forced, features, details
            return request_for(op, like.dtype, like.device, tuple(splits), width, *options)
        except ValueError as error:
            raise self.refuse(error) from None

    @property
    def communicator(self) -> Communicator:
        return _entry(self.name)[1]


# Entries live as long as their ProcessGroup, which is known here by its id alone.
_communicators: dict[int, Communicator] = {}
_by_options: dict[tuple[int, _Options], Group] = {}
_by_name: dict[str, tuple[Group, Communicator]] = {}
_numbers = itertools.count()
_lock = threading.RLock()  # re-entrant, for signal handlers and the garbage collector


def group_named(name: str) -> Group:
    return _entry(name)[0]


def default_group() -> ProcessGroup | None:
    """The framework's tensor-parallel group, else torch's default group, else None: no peers."""
    world = dist.group.WORLD  # None until torch.distributed is initialised
    return world and (framework.default_group() or world)


def group_of(
    process_group: ProcessGroup | None,
    backend: str | None = None,
    chunks: int | None = None,
    compress: str | None = None,
) -> Group:
    """Communicates nothing: backends are set up by the first call that needs them."""
    if torch.compiler.is_compiling():
        name = None if process_group is None else process_group.group_name
        return Group(*_fields_while_compiling(name, backend, chunks, compress))
    process_group = default_group() if process_group is None else process_group
    return _group(process_group, (backend, chunks, compress))


def group_for_call(
    process_group: ProcessGroup | None,
    backend: str | None,
    chunks: int | None,
    compress: str | None,
) -> Group:
    """`group_of`, where the peers are about to make a call and must hear of a bad option."""
    try:
        return group_of(process_group, backend, chunks, compress)
    except ValueError as error:
        raise group_of(process_group).refuse(error) from None


def _entry(name: str) -> tuple[Group, Communicator]:
    if (entry := _by_name.get(name)) is None:
        raise CommunicationError("this module's process group has been destroyed")
    return entry


@torch_compat.constant_when_compiled
def _fields_while_compiling(name: Any, *options: Any) -> tuple[Any, ...]:
    process_group = name and torch_compat.resolve_process_group(name)
    return astuple(_group(process_group or default_group(), options))


def _group(process_group: ProcessGroup | None, options: _Options) -> Group:
    key = id(process_group)
    if (group := _by_options.get((key, options))) is not None:
        return group
    if process_group is not None and not isinstance(process_group, ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup that includes this rank, got {process_group!r}"
        )
    backend, chunks, compress = options
    settings.checked_codec(compress)
    if backend is not None:
        backend_named(backend)
    if chunks is not None and (not isinstance(chunks, int) or chunks < 1):
        raise ValueError(f"chunks must be a positive integer or None, got {chunks!r}")
    with _lock:
        if (communicator := _communicators.get(key)) is None:
            communicator = _communicators[key] = Communicator(process_group)
            if process_group is not None:
                framework.on_new_group()
                weakref.finalize(process_group, _forget, key).atexit = False
        rank, size = communicator.wire.rank, communicator.wire.size
        name = f"group {next(_numbers)}, rank {rank} of {size}, {backend}, {chunks}, {compress}"
        group = Group(name, rank, size, *options)
        group = _by_options.setdefault((key, options), group)  # another thread's, perhaps
        _by_name[group.name] = group, communicator
    return group


def _forget(key: int) -> None:
    for options in list(_by_options):
        if options[0] == key:
            del _by_name[_by_options.pop(options).name]
    _communicators.pop(key).close()


ALONE = _group(None, (None, None, None))  # this process by itself, whatever groups exist
