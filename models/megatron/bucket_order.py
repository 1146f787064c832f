"""Makes Megatron's DDP reduce its buckets in one order on all replicas.

With `overlap_grad_reduce`, it starts a bucket as soon as that is complete, and trusts that replicas
complete theirs in the same order. But when a weight gradient is ready depends on the schedule, and
that on a replica's tokens and timings. Two replicas would then add up different buckets.

So a complete bucket waits for those before it. The order is the one that some replica saw in
its first step, as in torch's DDP.
"""

import functools
import itertools
import json
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tp_layers.kernels import torch_compat
from tp_layers.schedule.shadows import shadowed

_clock = itertools.count(1)


@dataclass
class _Turn:
    """Of one bucket group."""

    ready_at: int = 0  # when its latest gradient came
    start: Callable[[Any], None] | None = None  # stock's call, while it is held back
    has_started: bool = False
    order: Sequence["weakref.ref[Any]"] = ()  # all of the model's groups, once that is agreed


def _turn_of(group: Any) -> _Turn:
    return vars(group).setdefault("_tp_turn", _Turn())


@functools.cache
def install() -> None:
    """For good, since our own layers need it as much as patched ones."""
    from megatron.core.distributed import DistributedDataParallel, param_and_grad_buffer

    groups = param_and_grad_buffer._ParamAndGradBucketGroup
    _wrap(groups, "register_grad_ready", _register_grad_ready)
    _wrap(groups, "finish_grad_sync", _finish_group)
    _wrap(groups, "reset", _reset)
    _wrap(DistributedDataParallel, "finish_grad_sync", _finish_model)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        wrapper(self, lambda: stock(self, *args, **kwargs))

    setattr(owner, name, method)


def _register_grad_ready(group: Any, stock: Callable[[], None]) -> None:
    turn = _turn_of(group)
    turn.ready_at = next(_clock)

    def hold(*args: Any, **kwargs: Any) -> None:
        turn.start = lambda group: group.start_grad_sync(*args, **kwargs)

    with shadowed(group, start_grad_sync=hold):
        stock()
    for reference in turn.order if turn.start else ():
        if not _has_started(reference()):
            break


def _has_started(group: Any) -> bool:
    """Starts it, if it is being held back."""
    turn = _turn_of(group)
    if turn.start is not None:
        turn.start(group)
        turn.start = None
        turn.has_started = True
    return turn.has_started


def _finish_group(group: Any, stock: Callable[[], None]) -> None:
    _has_started(group)
    _reset(group, stock)


def _reset(group: Any, stock: Callable[[], None]) -> None:
    turn = _turn_of(group)
    turn.start = None
    turn.has_started = False
    stock()


def _finish_model(model: Any, stock: Callable[[], None]) -> None:
    stock()
    groups = [*model.bucket_groups, *model.expert_parallel_bucket_groups]
    if not model.ddp_config.overlap_grad_reduce or not groups or _turn_of(groups[0]).order:
        return
    # One that got no gradient goes last, so that it holds back no other.
    times = [_turn_of(group).ready_at or next(_clock) for group in groups]
    own = sorted(range(len(groups)), key=times.__getitem__)
    # The first to write wins, so nobody waits. Stages with the same buckets share their order.
    sizes = [[bucket.grad_data.numel() for bucket in group.buckets] for group in groups]
    key = f"tp-layers/buckets/{len(groups)}/{zlib.crc32(repr(sizes).encode())}"
    agreed = json.loads(torch_compat.default_store().compare_set(key, "", json.dumps(own)))
    order = [weakref.ref(groups[index]) for index in agreed]
    for group in groups:
        _turn_of(group).order = order
