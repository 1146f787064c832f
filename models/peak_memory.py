"""The most memory that this process has used since some moment: resident, or on its accelerator."""

import contextlib
import re
from pathlib import Path

import torch


def restart_peak(device_type: str) -> int | None:
    """Returns the bytes in use now. None if the peak cannot be reset, which only Linux can do."""
    if device_type != "cpu":
        module = torch.get_device_module(device_type)
        module.reset_peak_memory_stats()
        return module.memory_allocated()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
        return _status("VmRSS")
    return None


def peak(device_type: str) -> int | None:
    if device_type != "cpu":
        return torch.get_device_module(device_type).max_memory_allocated()
    with contextlib.suppress(OSError):
        return _status("VmHWM")
    return None


def _status(key: str) -> int | None:
    found = re.search(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else None
