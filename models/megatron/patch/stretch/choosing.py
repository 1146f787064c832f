"""Whether a Megatron layer is pipelined in this call, and if not, why."""

import inspect
import weakref
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from torch import Tensor, nn

from tp_layers.kernels.runtime.group import Group
from tp_layers.models.megatron.patch import families, hooks
from tp_layers.models.megatron.patch.stretch import recognition
from tp_layers.models.megatron.patch.stretch.steps import operands_of
from tp_layers.schedule import choice, vote
from tp_layers.schedule.choice import Pipelining

FOR_ATTENTION = {*inspect.signature(SelfAttention.forward).parameters} - {"self", "hidden_states"}
CACHES = ("inference_context", "inference_params")
_UNUSED = ("padding_mask", "input_ids", "dynamic_inference_decode_only")  # by a dense layer
# By the latest vote: why a layer must look for no stretch, or None. Recomputation goes by it too.
_verdicts = weakref.WeakKeyDictionary[nn.Module, str | None]()


def take_vote(model: nn.Module, layers: Any, hidden: Tensor) -> bool:
    """Whether the layers may look for stretches. The ranks vote only if one could be found."""
    dense = [each for each in layers if isinstance(getattr(each, "mlp", None), MLP)]
    group = group_of(dense[0]) if dense else None
    if group is None:
        return False
    reason = choice.why_no_stretch(group, hidden, _rows(dense[0], hidden, group))
    if reason is None and not vote.ranks_agree(model, group, hidden.device):
        reason = vote.DIFFERENT
    _verdicts.update(dict.fromkeys(dense, reason))
    return reason is None


def may_enter(layer: Any, hidden: Tensor) -> bool:
    if group_of(layer) is None or hooks.has_hooks(layer):
        return False
    return isinstance(choose(layer, hidden), Pipelining)


def group_of(layer: Any) -> Group | None:
    """That of its QKV, if that runs our forward."""
    qkv = getattr(getattr(layer, "self_attention", None), "linear_qkv", None)
    if not isinstance(qkv, families.CLASSES) or not families.is_fused(qkv.forward):
        return None
    return qkv.forward.options.on(getattr(qkv, "tp_group", None))


def why_not_arguments(args: tuple[Any, ...], options: dict[str, Any]) -> str | None:
    if len(args) > 1:
        return "its arguments are not given by name"
    for name, value in options.items():
        is_served = name in _UNUSED or (name in FOR_ATTENTION and name not in CACHES)
        if value is not None and not is_served:
            return f"it is given {name}"
    return None


def _rows(layer: Any, hidden: Tensor, group: Group) -> int:
    return hidden.shape[:-1].numel() * (group.size if layer.config.sequence_parallel else 1)


def choose(layer: Any, hidden: Tensor) -> Pipelining | str:
    group = group_of(layer)
    assert group is not None
    rows = _rows(layer, hidden, group)
    reason = _verdicts.get(layer) or recognition.why_not_layer(layer)
    reason = reason or recognition.why_not_dataflow(layer, inspect.unwrap(type(layer).forward))
    if reason is not None:
        return reason
    linears = [operands_of(linear, hidden).linear for linear in recognition.linears_of(layer)]
    if any(linear.plan.group != group for linear in linears):
        return "its linear layers have different options"
    return choice.for_stretch(linears, hidden, rows)
