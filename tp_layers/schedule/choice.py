"""Whether the schedule across layers runs, and if not, why. All ranks come to the same answer.

By rule it runs between hosts, where transfers are slow. Where timing is on, `trials.py` decides.
"""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tp_layers.autograd import Plan
from tp_layers.kernels import settings, torch_compat
from tp_layers.kernels.capture import is_capturing
from tp_layers.kernels.comm.call import SMALL_ROWS
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import trials
from tp_layers.schedule.layer import Deferral, Linear

_Result = TypeVar("_Result")

_CHUNKS = int(os.environ.get("NCH", 4))
_CHUNK_ROWS = {True: 128, False: 1024}  # on a CPU or not: a GEMM needs so many for its full speed
PIPELINED = "pipelined"
_FEW_TOKENS = "there are too few tokens"
_NOT_FASTER = "it was no faster when timed"
_MAY_RUN = "it may have run"
_LATEST = "the latest layer's"

# What the ranks have settled, by their communicator.
_settled = weakref.WeakKeyDictionary[Any, dict[object, Any]]()


class Pipelining(NamedTuple):
    chunks: int
    deferral: Deferral


def for_layer(
    input: Tensor, weights: tuple[Tensor, ...], plan: Plan, is_column: bool, rows: int
) -> Deferral | None:
    """For a layer by itself, on `rows` tokens in all."""
    assert plan.group is not None
    if rows < SMALL_ROWS * plan.group.size and not _setting(plan.group):  # every small call's way
        return None
    # Without a δX there is no transfer to hide behind, and no graph to read the deadline from.
    if not (torch.is_grad_enabled() and input.requires_grad):
        return None
    if not any(weight.requires_grad for weight in weights):
        return None
    deferral = _for_layer(Linear(weights, None, plan, is_column), input, rows)
    _answers(plan.group)[_LATEST] = deferral
    return None if isinstance(deferral, str) else deferral


def _for_layer(linear: Linear, input: Tensor, rows: int) -> Deferral | str:
    """How its backward runs, or why as one fused op."""
    group = linear.plan.group
    assert group is not None
    reason = obstacle(group, (input, *linear.weights), rows)
    if reason is not None:
        return reason
    deferral = _deferral(group)
    if _setting(group) or not _is_timed(group, input):
        return deferral
    name = _size_class("a layer", [linear], rows)
    time = functools.partial(trials.time_layer, name, linear, rows, deferral)
    return _once(group, (name, deferral), time) or _NOT_FASTER


def for_stretch(linears: Sequence[Linear], input: Tensor, rows: int) -> Pipelining | str:
    """For a block's Row, Column, Row and Column. A string says why they run by themselves."""
    group = linears[0].plan.group
    assert group is not None
    weights = (weight for linear in linears for weight in linear.weights)
    reason = why_no_stretch(group, (input, *weights), rows)
    if reason is not None:
        return reason
    setting = _setting(group)
    deferral = _deferral(group)
    most = rows // (group.size if setting else _CHUNK_ROWS[input.is_cpu])
    if most < 2:
        return _FEW_TOKENS
    if setting or not _is_timed(group, input):
        return Pipelining(min(most, _CHUNKS), deferral)
    name = _size_class("a block" if torch.is_grad_enabled() else "a block's forward", linears, rows)
    counts = [count for count in (2, 4, 8) if count <= most]

    def time() -> int:
        return trials.time_stretch(name, linears, rows, counts, deferral, for_layer)

    count = _once(group, (name, deferral, len(counts)), time)
    return Pipelining(count, deferral) if count else _NOT_FASTER


def why_no_stretch(group: Group, tensors: Sequence[Tensor], rows: int) -> str | None:
    """What rules a stretch out, whatever the block is like. It is quick."""
    if _setting(group) in ("wgrad", "regather"):
        return f"TP_LAYERS_SCHEDULE is {_setting(group)}"
    return obstacle(group, tensors, rows)


def describe_stretch(choice: Pipelining | str) -> str:
    if isinstance(choice, str):
        return f"not {PIPELINED}: {choice}"
    return f"{PIPELINED} in {choice.chunks} chunks, with deferred weight gradients"


def describe_layers(group: Group) -> str:
    """What the layers outside a stretch have done of late, for a report."""
    latest = _answers(group).get(_LATEST, "there are too few tokens, or no gradients")
    if isinstance(latest, str):
        return f"overlap within each op only: {latest}"
    return "deferred weight gradients" + ", early re-gathers" * latest.regathers_early


def has_run(group: Group) -> bool:
    """Whether the schedule may have run on this group, so that a backward pass has a backlog."""
    return _MAY_RUN in _answers(group)


def why_not_eager(tensors: Sequence[Tensor]) -> str | None:
    """The schedule's transfers outlive the ops that start them, which no tracer can follow."""
    if torch.compiler.is_compiling():
        return "torch.compile orders the ops itself"
    if is_capturing(tensors[0].device):
        return "a graph is being captured"
    if is_watched() or torch.jit.is_tracing() or torch_compat.in_forward_mode_ad():
        return "a dispatch mode or a tracer watches the ops"
    if not all(map(is_plain, tensors)):
        return "it is given a tensor subclass"
    return None


def is_watched() -> bool:
    return bool(torch_compat.active_dispatch_modes()) or torch_compat.functorch_level() is not None


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_neg()


def obstacle(group: Group, tensors: Sequence[Tensor], rows: int) -> str | None:
    """Why no part of the schedule runs on these tensors, which hold `rows` tokens in all."""
    setting = _setting(group)
    if setting == "off":
        return "TP_LAYERS_SCHEDULE is off"
    if group.size == 1:
        return "there is one rank"
    if setting is None and rows < SMALL_ROWS * group.size:
        return _FEW_TOKENS
    reason = why_not_eager(tensors) or _why_link_needs_none(group, tensors[0], setting)
    if reason is None:
        _answers(group)[_MAY_RUN] = True
    return reason


def _why_link_needs_none(group: Group, like: Tensor, setting: str | None) -> str | None:
    forced = group.backend or settings.backend()
    is_timed = _is_timed(group, like)
    topic = f"schedule {setting or 'auto'}, holding {_deferral(group).most_bytes or 'auto'} bytes"

    def ask(transport: Any) -> str | None:
        transport.wire.compare("choosing a schedule", topic)
        if setting is not None:
            return None
        if forced is not None and not (transport.name == forced and transport.overlaps):
            return f"the backend {forced} has a schedule of its own"
        wire = transport.wire
        # CPU ranks that share no memory talk through the network, whatever their hosts are called.
        if not is_timed and (wire.board is not None if like.is_cpu else len(set(wire.hosts)) == 1):
            return "the ranks share a host, whose link is fast"
        return None

    key = topic, forced, is_timed, like.device
    return _once(group, key, lambda: group.consult(like, topic, ask))


def _setting(group: Group) -> str | None:
    try:
        return settings.schedule()
    except ValueError as error:
        raise group.refuse(error) from None


def _deferral(group: Group) -> Deferral:
    try:
        return Deferral(settings.schedule() != "wgrad", settings.schedule_bytes())
    except ValueError as error:
        raise group.refuse(error) from None


def _is_timed(group: Group, like: Tensor) -> bool:
    is_fixed = group.backend or group.chunks or settings.backend() or settings.chunks()
    return not is_fixed and tuning.is_on(like.device)


def _size_class(kind: str, linears: Sequence[Linear], rows: int) -> str:
    plan = linears[0].plan
    assert plan.group is not None
    dtype = linears[0].weights[0].dtype
    codec = plan.group.compress or settings.compress()
    layers = ", ".join(
        f"{'column' if linear.is_column else 'row'} {linear.plan.features or 'of unknown size'}"
        for linear in linears
    )
    tokens = "sharded" if plan.sequence_parallel else "whole"
    return (
        f"{kind} ({dtype}{f' as {codec}' if codec else ''}, up to {1 << (rows - 1).bit_length()} "
        f"{tokens} tokens, width={linears[0].width}, {layers})"
    )


def _answers(group: Group) -> dict[object, Any]:
    return _settled.setdefault(group.communicator, {})


def _once(group: Group, key: object, settle: Callable[[], _Result]) -> _Result:
    answers = _answers(group)
    if key not in answers:
        answers[key] = settle()
    return answers[key]
