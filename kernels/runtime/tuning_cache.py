"""The timed choices on disk: one small JSON file each, named by all that the timing rests on."""

import contextlib
import hashlib
import json
import os
import platform
import tempfile
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tp_layers.kernels import settings
from tp_layers.kernels.comm.wire import Wire
from tp_layers.kernels.errors import warn_once

FORMAT = 1
Key = dict[str, Any]

_PACKAGES = ("tp-layers", "triton", "torch-npu", "nvidia-nccl-cu12", "nvidia-nccl-cu13")


def key(wire: Wire, device: torch.device, call: str, candidates: list[str]) -> Key:
    """All ranks call this together. It has no host's name, since a resumed job gets other hosts."""
    versions = {"torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(PackageNotFoundError):
            versions[package] = version(package)
    if device.type == "cpu":
        cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        hardware = f"{torch.get_num_threads()} threads of {cpu}"
    else:
        hardware = torch.get_device_module(device).get_device_name(device)
    return {
        "call": call,
        "candidates": candidates,
        "device": hardware,
        "hosts": wire.hosts,
        "transport": str(dist.get_backend(wire.group)),
        "hardware_queues": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"),
        "workspace_bytes": settings.workspace_bytes(device.type),
        "versions": versions,
    }


def load(key: Key) -> str | None:
    """None if there is no usable choice: a damaged file is timed again and replaced."""
    try:
        stored = json.loads(_path(key).read_bytes())
        usable = stored["format"] == FORMAT and stored["choice"] in key["candidates"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return stored["choice"] if usable else None


def store(key: Key, choice: str) -> str:
    """Returns the choice that stands. The first group to store one decides for all others, so
    that data-parallel copies run now what they will read back after a restart."""
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(json.dumps({"format": FORMAT, "choice": choice, **key}, indent=1))
            try:
                os.link(draft, path)  # fails if it exists, as a rename would not
            except OSError:
                if (earlier := load(key)) is not None:
                    return earlier
                draft.replace(path)
    except OSError as error:
        warn_once(
            f"cannot store timed choices in {path.parent} ({error.strerror}), so a resumed run "
            "may choose differently; set TP_LAYERS_CACHE_DIR"
        )
    return choice


def _path(key: Key) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return Path(settings.cache_directory(), f"choice-{digest[:24]}.json")
