"""Streamed datasets, which accelerate reads on the first rank and deals out to its processes."""

import functools
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from tp_layers.dtensor.trainers.replica_group import ReplicaGroup
from tp_layers.schedule.shadows import shadowed


class _Collate(functools.partial):
    """Marks a loader as the replicas'. accelerate builds the loader anew to skip batches, and
    passes on little else."""

    count: int
    index: int


def mark(loader: Any, replicas: ReplicaGroup) -> None:
    loader.collate_fn = _Collate(loader.collate_fn)
    loader.collate_fn.count = replicas.size
    loader.collate_fn.index = replicas.index


def deal_to_replicas(library: Any) -> None:
    """`library` is accelerate.data_loader."""
    from accelerate.utils import initialize_tensors

    dispatcher = library.DataLoaderDispatcher
    stock_init = dispatcher.__init__
    stock_fetch = dispatcher._fetch_batches

    @functools.wraps(stock_init)
    def init(loader: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(loader, *args, **kwargs)
        if isinstance(collate := kwargs.get("collate_fn"), _Collate):
            loader.state = SimpleNamespace(
                num_processes=collate.count, process_index=collate.index, device=loader.state.device
            )

    @functools.wraps(stock_fetch)
    def fetch(loader: Any, iterator: Any) -> Any:
        """The first replica's other ranks receive, as those of the other replicas do."""
        if not isinstance(loader.state, SimpleNamespace):
            return stock_fetch(loader, iterator)
        with shadowed(loader.state, process_index=dist.get_rank()):
            batch, description = stock_fetch(loader, iterator)
        if batch is None and description[0] is not None and loader.state.process_index == 0:
            batch = initialize_tensors(description[0])
        return batch, description

    dispatcher.__init__ = init
    dispatcher._fetch_batches = fetch
