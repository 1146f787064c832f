"""What a training framework around the kernels and layers can supply.

`models/` fills them in when the package is imported, so nothing below it has to know a framework.
This module imports nothing heavy, for the same reason as `lazy.py`.
"""

from collections.abc import Callable
from typing import Any

# The tensor-parallel ProcessGroup that `group=None` stands for, or None for torch's default group.
default_group: Callable[[], Any] = lambda: None  # noqa: E731

# Runs on every rank, before a process group's first call.
on_new_group: Callable[[], None] = lambda: None  # noqa: E731

# A parameter's entry in the framework's distributed checkpoints; see `sharded_state_dict`.
checkpoint_entry: Callable[..., Any]
