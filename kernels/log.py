"""Messages to the user, each said once in a job."""

import logging
import os
import sys

import torch.distributed as dist

_logger = logging.getLogger("tp_layers")
_logger.setLevel(_logger.level or logging.INFO)
_said: set[str] = set()


def say_once(message: str, any_rank: bool = False, level: int = logging.INFO) -> None:
    """Logs on rank 0, or on `any_rank`. Prints instead if the program has not set up logging."""
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", "0"))
    if (rank and not any_rank) or message in _said or not _logger.isEnabledFor(level):
        return
    _said.add(message)
    if _logger.hasHandlers():
        _logger.log(level, "tp-layers: %s", message)
    else:
        print(f"tp-layers: {message}", file=sys.stderr, flush=True)
