"""Whether the network between CPU hosts is slow enough for each part to repay its Python.

A full trial would take a CPU minutes. This times one gather and one GEMM instead, and scales them
to a transformer block of that width: ten transfers, and 36 GEMMs of width × width over the ranks.
"""

import bisect
import time
from collections.abc import Callable

from torch import Tensor

from tp_layers.kernels import open_ops, settings
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import matmul
from tp_layers.kernels.runtime import tuning_cache
from tp_layers.kernels.runtime.group import Group

FAST, SLOW, VERY_SLOW = SPEEDS = "fast", "slow", "very slow"
# Between those, as the link's time over the GEMMs'. Below the first, a transfer is mostly TCP's
# work on this core, which nothing can hide. A stretch makes four times as many, which pays once the
# link is about as busy as the whole compute: near twice what these GEMMs take at their best.
_BORDERS = (0.6, 1.8)
_NOISE = 1.4  # within this factor of a border, the first answer is stored, so that runs repeat
_SHARD_BYTES = 1 << 20
_GEMM_ROWS = 256
_REPEATS = 5


def speed(group: Group, like: Tensor, width: int) -> str:
    """One of SPEEDS, for rows of `width` in the dtype of `like`. All ranks call it together."""
    shard = like.new_ones(max(1, _SHARD_BYTES // (width * like.itemsize)), width)
    splits = [len(shard)] * group.size
    x = like.new_ones(_GEMM_ROWS, width)
    weight = like.new_ones(width, min(width, 1024))
    out = like.new_empty(len(x), weight.shape[1])

    def gather() -> None:
        open_ops.start_gather(group, shard, splits, Op.ALL_GATHER_WEIGHT_GRAD).wait()

    # For one token.
    link = 10 * _seconds(gather) / sum(splits)
    gemms = 36 * _seconds(lambda: matmul(x, weight, out)) * width / out.numel() / group.size
    name = f"the link's load ({like.dtype}, width={width}, {group.compress or settings.compress()})"

    def settle(wire: Wire) -> str:
        load = link / gemms
        least, most = (bisect.bisect(_BORDERS, load * factor) for factor in (1 / _NOISE, _NOISE))
        key = tuning_cache.key(wire, like.device, name, list(SPEEDS[least : most + 1]))
        answer = SPEEDS[bisect.bisect(_BORDERS, load)]
        if wire.rank == 0 and least < most:
            answer = tuning_cache.load(key) or tuning_cache.store(key, answer)
        return wire.exchange(name, answer)[0]

    return group.consult(like, name, lambda transport: settle(transport.wire))


def _seconds(run: Callable[[], object]) -> float:
    """The shortest, since all that disturbs a run makes it longer."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
