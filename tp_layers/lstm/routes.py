"""Which route an LSTM's call takes.

    units      each rank computes its hidden units, and the state is exchanged at every step
    batch      the weights are gathered, and each rank runs all steps of some sequences
    sequence   the weights are gathered, and the state passes from one sequence shard to the next

The choice rests on the sizes, the dtype, the kind of device and whether the ranks share memory,
and on no timing. So all ranks make the same one, and a resumed run gets the same bits.
"""

import os
from typing import Any, NamedTuple

from torch import Tensor

from tp_layers.kernels.compute.gemm import is_native_faster
from tp_layers.kernels.runtime.group import Group

ROUTES = ("units", "batch", "sequence")
USUAL_STEPS = 128  # stands in for a length that is not known in time
_LARGEST_LAYER_BYTES = 512 << 20  # its gradient and the buffers of both take as much again each


class _Costs(NamedTuple):
    """Each in the bytes that a link carries in the same time."""

    step: int  # a step's exchanges and launches, forward and backward
    memory: int  # a link's byte takes as long as this many from memory


# A CPU's are for a slow link, where a wrong choice costs most. On an accelerator a step by unit is
# some 20 launches, or 0.3 ms.
_CPU = _Costs(step=12 << 10, memory=128)
_ACCELERATOR = _Costs(step=32 << 20, memory=16)
_TILE_UNITS = 32  # a rank with fewer would leave the native GEMM's tiles part empty
_HIDING_ROWS = 8  # beyond so many, a step's GEMM increasingly hides the reading of its weights


def runs_natively_in_shared_memory(group: Group, like: Tensor) -> bool:
    """All ranks call this together."""
    is_shared = group.consult(like, "an LSTM's route", lambda transport: transport.name == "shm")
    return is_shared and is_native_faster(like.dtype, USUAL_STEPS)


def checked(route: str | None, what: str = "route") -> str | None:
    if route is not None and route not in ROUTES:
        raise ValueError(f"{what} must be one of {', '.join(ROUTES)}, or unset; got {route!r}")
    return route


def by_default() -> str | None:
    return checked(os.environ.get("TP_LAYERS_LSTM_ROUTE") or None, "TP_LAYERS_LSTM_ROUTE")


def fastest(lstm: Any, steps: int, batch: int, like: Tensor, is_native: bool) -> str:
    """Compares what a rank sends and waits for in the widest layer, forward and backward."""
    ranks, directions = lstm.group.size, 1 + lstm.bidirectional
    if ranks == 1:
        return "batch"
    if is_native and not lstm.proj_size and lstm.hidden_size >= _TILE_UNITS * ranks:
        return "units"  # a step's exchange then takes about a microsecond
    costs = _CPU if like.device.type == "cpu" else _ACCELERATOR
    size = like.dtype.itemsize
    outputs = lstm.proj_size or lstm.hidden_size
    inputs = max(lstm.input_size, directions * outputs if lstm.num_layers > 1 else 0)
    recurrent = size * directions * lstm.hidden_size * (4 * outputs + lstm.proj_size)
    weights = recurrent + size * directions * 4 * lstm.hidden_size * inputs
    if weights > _LARGEST_LAYER_BYTES:
        return "units"

    def sent(whole: int) -> int:
        return whole * (ranks - 1) // ranks

    # By unit, x travels three times, and so does h. Gathered, the weights travel twice, or three
    # times if other layers come between forward and backward.
    row = size * (inputs + directions * outputs)
    by_unit = steps * (directions * costs.step + batch * sent(3 * row))
    gathered = sent(weights) * (2 if lstm.num_layers == 1 else 3)
    reading = sent(2 * recurrent) // costs.memory  # a rank reads all recurrent weights at each step
    if batch < ranks:
        return "sequence" if gathered + steps * reading <= by_unit else "units"
    exposed = reading * _HIDING_ROWS // max(_HIDING_ROWS, batch // ranks)
    gathered += steps * (batch * (sent(2 * row) // ranks) + exposed)
    return "batch" if gathered <= by_unit else "units"
