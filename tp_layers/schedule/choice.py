"""Whether the schedule across layers runs, and if not, why. All ranks come to the same answer.

Where timing is on, as it is on accelerators, `trials.py` decides. Elsewhere it runs between hosts,
and on CPUs only if `link_load.py` finds the network slow.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from tp_layers.autograd import Plan
from tp_layers.kernels import settings, torch_compat
from tp_layers.kernels.capture import is_capturing, is_on_side_stream
from tp_layers.kernels.comm.call import SMALL_ROWS
from tp_layers.kernels.log import say_once
from tp_layers.kernels.runtime import tuning
from tp_layers.kernels.runtime.group import Group
from tp_layers.schedule import link_load, trials
from tp_layers.schedule.layer import Deferral, Linear

_Result = TypeVar("_Result")

PIPELINED = "pipelined"

_CHUNKS = 4
_CPU_CHUNK_ROWS = 128  # a GEMM needs so many for its full speed
_ACCELERATOR_CHUNK_ROWS = 1024
_CPU_BLOCK_WORK = 1 << 30  # multiplications on a rank. With fewer, the chunks' Python eats the gain
_FEW_TOKENS = "there are too few tokens"
_COMPILED = "torch.compile orders the ops itself"
_NOT_FASTER = "it was no faster when timed"

# What the ranks have settled, by their communicator. Two keys hold what has happened instead.
_settled = weakref.WeakKeyDictionary[Any, dict[object, Any]]()
_MAY_HAVE_RUN = "may have run"
_LATEST = "the latest layer's choice"


class Pipelining(NamedTuple):
    chunks: int
    deferral: Deferral


def for_layer(
    input: Tensor, weights: tuple[Tensor, ...], plan: Plan, is_column: bool, rows: int
) -> Deferral | None:
    """For a layer by itself, on `rows` tokens in all. None: its backward is one fused op."""
    assert plan.group is not None
    if rows < SMALL_ROWS * plan.group.size and not _setting(plan.group):  # every small call's way
        return None
    # Without a δX there is no transfer to hide behind, and no graph to read a deadline from.
    if not (torch.is_grad_enabled() and input.requires_grad):
        return None
    if not any(weight.requires_grad for weight in weights):
        return None
    deferral = _for_layer(plan.group, Linear(weights, None, plan, is_column), input, rows)
    _answers(plan.group)[_LATEST] = deferral
    return None if isinstance(deferral, str) else deferral


def for_stretch(linears: Sequence[Linear], input: Tensor, rows: int) -> Pipelining | str:
    """For a block's Row, Column, Row and Column. A string says why they run by themselves."""
    group = linears[0].plan.group
    assert group is not None
    weights = (weight for linear in linears for weight in linear.weights)
    reason = why_no_stretch(group, input, rows) or why_not_eager(list(weights))
    if reason is not None:
        return reason
    if is_watched():  # selective checkpointing must find our custom ops
        return "a dispatch mode watches the ops"
    deferral = _deferral(group)
    if _setting(group):
        most = rows // group.size
        return Pipelining(min(most, _CHUNKS), deferral) if most > 1 else _FEW_TOKENS
    most = rows // (_CPU_CHUNK_ROWS if input.is_cpu else _ACCELERATOR_CHUNK_ROWS)
    if most < 2:
        return _FEW_TOKENS
    if not is_timed(group, input):
        work = rows * sum(linear.plan.features * linear.width for linear in linears) // group.size
        if input.is_cpu and work < _CPU_BLOCK_WORK:
            return "the block is too small to repay the chunks"
        return Pipelining(min(most, _CHUNKS), deferral)
    name = _size_class("a block" if torch.is_grad_enabled() else "a block's forward", linears, rows)
    counts = [count for count in (2, 4, 8) if count <= most]

    def time() -> int:
        return trials.time_stretch(name, linears, rows, counts, deferral, for_layer)

    count = once(group, (name, deferral, len(counts)), time)
    if not count:
        _answers(group)[_rejected(input, rows)] = _NOT_FASTER
    return Pipelining(count, deferral) if count else _NOT_FASTER


def may_defer(group: Group, input: Tensor) -> bool:
    """For experts. Deferring changes none of their transfers, so it needs no timing and no vote."""
    return _setting(group) != "off" and why_not_eager([input]) is None


def why_no_stretch(group: Group, hidden: Tensor, rows: int) -> str | None:
    """What rules out a stretch on these hidden states, whatever the blocks are. It is quick."""
    if _setting(group) in ("wgrad", "regather"):
        return f"TP_LAYERS_SCHEDULE is {_setting(group)}"
    reason = _obstacle(group, [hidden], rows, hidden.shape[-1])
    if reason is None and _link_speed(group, hidden, hidden.shape[-1]) == link_load.SLOW:
        return "the link is too fast to repay the chunks"
    return reason or _answers(group).get(_rejected(hidden, rows))


def why_not_eager(tensors: Sequence[Tensor]) -> str | None:
    """The schedule's transfers outlive the ops that start them, which no tracer can follow."""
    if torch.compiler.is_compiling():
        return _COMPILED
    if is_capturing(tensors[0].device):
        return "a graph is being captured"
    if is_on_side_stream(tensors[0].device):
        return "it runs on a side stream"
    if _is_traced():
        return "a tracer records the ops"
    if not all(map(_is_plain, tensors)):
        return "it is given a tensor subclass"
    return None


@torch_compat.constant_when_compiled
def report_compiled() -> bool:
    """While a layer is traced."""
    say_once(f"across layers, compiled code: overlap within each op only: {_COMPILED}")
    return True


def is_watched() -> bool:
    return torch_compat.active_dispatch_modes() > 0


def may_have_run(group: Group) -> bool:
    return _MAY_HAVE_RUN in _answers(group)


def forget(group: Group) -> None:
    """After the link has changed. All ranks call this together."""
    _answers(group).clear()


def describe_stretch(choice: Pipelining | str) -> str:
    if isinstance(choice, str):
        return f"not {PIPELINED}: {choice}"
    return f"{PIPELINED} in {choice.chunks} chunks, with deferred weight gradients"


def describe_layers(group: Group) -> str:
    """What the layers outside a stretch have done of late."""
    latest = _answers(group).get(_LATEST, f"{_FEW_TOKENS}, or no gradients")
    if isinstance(latest, str):
        return f"overlap within each op only: {latest}"
    return "deferred weight gradients" + ", early re-gathers" * latest.regathers_early


def _for_layer(group: Group, linear: Linear, input: Tensor, rows: int) -> Deferral | str:
    reason = _obstacle(group, [input, *linear.weights], rows, linear.width)
    if reason is not None:
        return reason
    deferral = _deferral(group)
    if _setting(group) or not is_timed(group, input):
        return deferral
    name = _size_class("a layer", [linear], rows)
    timed = once(group, (name, deferral), lambda: trials.time_layer(name, linear, rows, deferral))
    return timed or _NOT_FASTER


def _obstacle(group: Group, tensors: Sequence[Tensor], rows: int, width: int) -> str | None:
    """Why no part of the schedule runs."""
    setting = _setting(group)
    if setting == "off":
        return "TP_LAYERS_SCHEDULE is off"
    if group.size == 1:
        return "there is one rank"
    if setting is None and rows < SMALL_ROWS * group.size:
        return _FEW_TOKENS
    reason = why_not_eager(tensors) or _why_link_needs_none(group, tensors[0], width)
    if reason is None:
        _answers(group)[_MAY_HAVE_RUN] = True
    return reason


def _why_link_needs_none(group: Group, like: Tensor, width: int) -> str | None:
    setting = _setting(group)
    forced = group.backend or settings.backend()
    by_timing = is_timed(group, like)
    topic = f"schedule {setting or 'auto'}, holding {_deferral(group).most_bytes or 'auto'} bytes"

    def ask(transport: Any) -> str | None:
        wire = transport.wire
        wire.compare("choosing a schedule", topic)
        if setting is not None or by_timing:
            return None
        if forced is not None and not (transport.name == forced and transport.overlaps):
            return f"the backend {forced} has a schedule of its own"
        # CPU ranks that share no memory talk through the network, whatever their hosts are called.
        is_one_host = wire.board is not None if like.is_cpu else len(set(wire.hosts)) == 1
        return "the ranks share a host, whose link is fast" if is_one_host else None

    key = topic, forced, by_timing, like.device
    reason = once(group, key, lambda: group.consult(like, topic, ask))
    if reason is None and _link_speed(group, like, width) == link_load.FAST:
        return "the link is fast"
    return reason


def _link_speed(group: Group, like: Tensor, width: int) -> str | None:
    """Between CPU hosts, unless something else decides, or nothing may be measured."""
    is_fixed = settings.tune() is False or torch.are_deterministic_algorithms_enabled()
    if not like.is_cpu or is_fixed or _setting(group) or is_timed(group, like):
        return None
    kind = like.dtype, width, group.compress or settings.compress()
    return once(group, kind, lambda: link_load.speed(group, like.detach(), width))


def is_timed(group: Group, like: Tensor) -> bool:
    is_fixed = group.backend or group.chunks or settings.backend() or settings.chunks()
    return not is_fixed and tuning.is_on(like.device)


def _is_traced() -> bool:
    if torch.jit.is_tracing() or torch_compat.in_forward_mode_ad():
        return True
    if is_watched():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        return get_proxy_mode() is not None
    return torch_compat.functorch_level() is not None


def _rejected(hidden: Tensor, rows: int) -> object:
    return "stretch", (rows - 1).bit_length(), hidden.shape[-1], torch.is_grad_enabled()


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_neg()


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


def _size_class(kind: str, linears: Sequence[Linear], rows: int) -> str:
    """As in `tuning.size_class`, it may hold only what all ranks agree on."""
    plan = linears[0].plan
    assert plan.group is not None
    codec = plan.group.compress or settings.compress()
    dtype = f"{linears[0].weights[0].dtype}{f' as {codec}' if codec else ''}"
    tokens = f"up to {1 << (rows - 1).bit_length()} {'sharded ' * plan.sequence_parallel}tokens"
    layers = ", ".join(
        f"{'column' if linear.is_column else 'row'} {linear.plan.features or 'of unknown size'}"
        for linear in linears
    )
    return f"{kind} ({dtype}, {tokens}, width={linears[0].width}, {layers})"


def _answers(group: Group) -> dict[object, Any]:
    return _settled.setdefault(group.communicator, {})


def once(group: Group, key: object, settle: Callable[[], _Result]) -> _Result:
    answers = _answers(group)
    if key not in answers:
        # Selective checkpointing would keep a trial's results, and replay them as the model's.
        with torch_compat.without_dispatch_modes() if is_watched() else contextlib.nullcontext():
            answers[key] = settle()
    return answers[key]
