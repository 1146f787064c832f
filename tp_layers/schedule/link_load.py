"""Whether the network between CPU hosts is slow enough for the schedule to repay its Python.

A full trial would take a CPU minutes. This times one gather and one GEMM instead, and scales them
to a transformer block of that width: ten transfers, and 36 GEMMs of width × width over the ranks.
"""

import time
from collections.abc import Callable

from torch import Tensor

from tp_layers.kernels import open_ops
from tp_layers.kernels.comm.call import Op
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.compute.gemm import matmul
from tp_layers.kernels.runtime import tuning_cache
from tp_layers.kernels.runtime.group import Group

_WORTHWHILE = 0.3  # the link's time over the GEMMs'
_NOISE = 2  # within this factor of it, the first answer is stored, so that runs repeat their bits
_SHARD_BYTES = 1 << 20
_GEMM_ROWS = 256
_REPEATS = 5


def is_slow(group: Group, like: Tensor, width: int) -> bool:
    """For rows of `width` in the dtype of `like`. All ranks call this together."""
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
    name = f"the link's load ({like.dtype}, width={width})"

    def settle(wire: Wire) -> bool:
        key = tuning_cache.key(wire, like.device, name, ["fast", "slow"])
        load = link / gemms
        answer = "slow" if load > _WORTHWHILE else "fast"
        if wire.rank == 0 and _WORTHWHILE / _NOISE < load < _WORTHWHILE * _NOISE:
            answer = tuning_cache.load(key) or tuning_cache.store(key, answer)
        return wire.exchange(name, answer)[0] == "slow"

    return group.consult(like, name, lambda transport: settle(transport.wire))


def _seconds(run: Callable[[], object]) -> float:
    """The shortest, since all that disturbs a run makes it longer."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
