"""Making GradScaler skip a step on all ranks or on none.

DTensor tells the ranks of an overflow only if the first gradient in the list is sharded. After a
norm's replicated gradient, an overflow in one rank's shard would stop that rank alone.
"""

import functools
from typing import Any

from tp_layers.kernels import torch_compat


@functools.cache
def check_all_shards() -> None:
    """Puts the most sharded gradient first. The order changes nothing else."""
    handlers = torch_compat.dtensor_handlers
    op = torch_compat.unscale_op
    if (stock := handlers.get(op)) is None:
        return

    def replicas(grad: Any) -> int:
        return sum(placement.is_replicate() for placement in getattr(grad, "placements", ()))

    def handler(op: Any, args: Any, kwargs: Any) -> Any:
        return stock(op, (sorted(args[0], key=replicas), *args[1:]), kwargs)

    handlers[op] = handler
