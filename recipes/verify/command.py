"""`tp-layers verify`."""

import contextlib
import functools
import logging
import platform
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version

import torch
import torch.distributed as dist

from tp_layers.kernels.backends import Backend
from tp_layers.kernels.backends.registry import backends
from tp_layers.kernels.compute import native
from tp_layers.kernels.errors import SelfCheckError
from tp_layers.models.device import best_device_type, describe_device
from tp_layers.recipes.commands import Verify
from tp_layers.recipes.launch import check_backend, default_ranks, launch, ranks_of_torchrun, say
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.verify.cases import (
    Case,
    exact_cases,
    forbid_rounding,
    int8_cases,
    open_backend,
    run_cases,
)
from tp_layers.recipes.verify.setting import Setting


def verify(command: Verify) -> int:
    check_backend(command.backend)
    forbid_rounding()
    job = functools.partial(_verify_on_rank, command.backend, command.coc_compress != "off")
    ranks = default_ranks(command.device)
    if best_device_type() == "cuda":  # one GPU serves two ranks too
        ranks = ranks_of_torchrun() or 2
    return launch(job, command.tp or ranks, command.device, share_devices=True)


def _verify_on_rank(only: str, only_compressed: bool, device: torch.device) -> int:
    forbid_rounding()
    start_megatron(device, dist.get_world_size())
    logging.getLogger("tp_layers").setLevel(logging.WARNING)
    packages = ", ".join(_versions("tp-layers", "torch", "megatron-core", "torch-npu", "triton"))
    say(f"{packages}, Python {platform.python_version()} on {platform.platform()}")
    say(f"native kernels: {native.WHY_MISSING or native.lib.instruction_set()}")
    for rank, description in enumerate(_from_all(describe_device(device))):
        say(f"rank {rank}: {description}")
    failures = 0
    for name in [only] if only else backends():
        opened = open_backend(backends()[name], device)
        if isinstance(opened, Backend):
            for problem in dict.fromkeys(opened.failed_ops.values()):
                failures += 1
                say(f"{name}: FAILED ({problem})")
            if not only_compressed:
                failures += _run_cases(name, _cases(name, device))
            if opened.compresses and name != "shm" and dist.get_world_size() > 1:
                failures += _run_cases(f"{name} with int8", _int8_cases(name, device))
            elif only_compressed:
                failures += bool(only)
                say(f"{name}: it does not compress")
        else:
            failed = bool(only) or isinstance(opened, SelfCheckError)
            failures += failed
            say(f"{name}: {'FAILED' if failed else 'unavailable'} ({opened})")
    say(f"{failures} FAILED" if failures else "all checks passed")
    return int(failures > 0)


def _versions(*packages: str) -> Iterator[str]:
    for package in packages:
        with contextlib.suppress(PackageNotFoundError):
            yield f"{package} {version(package)}"


def _from_all(value: str) -> list[str]:
    values = [""] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _run_cases(backend: str, cases: Iterator[Case]) -> int:
    outcome = run_cases(cases)
    for failure in outcome.failures:
        say(f"  FAILED {backend} {failure}")
    say(f"{backend}: available; {outcome}")
    return len(outcome.failures)


def _cases(backend: str, device: torch.device) -> Iterator[Case]:
    yield from exact_cases(backend, device)
    yield _megatron_step(Setting(backend, torch.float32, device))
    if device.type != "cpu":
        yield _megatron_step(Setting(backend, torch.bfloat16, device))


def _int8_cases(backend: str, device: torch.device) -> Iterator[Case]:
    yield from int8_cases(backend, device)
    if backend != "reference":
        yield _megatron_step(Setting(backend, torch.float32, device, compress="int8"))


def _megatron_step(at: Setting) -> Case:
    from tp_layers.recipes.verify.megatron_case import check_megatron  # after start_megatron

    return f"Megatron step {at.dtype}", functools.partial(check_megatron, at)
