"""`tp-layers verify`."""

import contextlib
import functools
import logging
import os
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import PackageNotFoundError, version

import torch
import torch.distributed as dist

from tp_layers.kernels import BackendUnavailableError
from tp_layers.kernels.backends import Backend
from tp_layers.kernels.backends.registry import backends
from tp_layers.kernels.compute import native
from tp_layers.kernels.errors import SelfCheckError
from tp_layers.kernels.runtime.group import group_of
from tp_layers.lstm_routes import ROUTES
from tp_layers.models.device import best_device_type, describe_device
from tp_layers.recipes.commands import Verify
from tp_layers.recipes.launch import check_backend, default_ranks, launch, ranks_of_torchrun, say
from tp_layers.recipes.parallel import start_megatron
from tp_layers.recipes.verify.int8_cases import check_compressed_op
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op, check_w8a16
from tp_layers.recipes.verify.setting import Setting

Case = tuple[str, Callable[[], object]]


def verify(command: Verify) -> int:
    check_backend(command.backend)
    # TF32 keeps 10 bits of an fp32 factor, and NVIDIA's containers force it on. The ranks inherit
    # these, which must be set before CUDA starts.
    os.environ.update(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0", NVIDIA_TF32_OVERRIDE="0")
    os.environ.pop(
        "TP_LAYERS_COMPRESS", None
    )  # most cases must be exact, and the others ask for it
    job = functools.partial(_verify_on_rank, command.backend, command.coc_compress != "off")
    ranks = default_ranks(command.device)
    if best_device_type() == "cuda":  # one GPU serves two ranks too
        ranks = ranks_of_torchrun() or 2
    return launch(job, command.tp or ranks, command.device, share_devices=True)


def _verify_on_rank(only: str, only_compressed: bool, device: torch.device) -> int:
    torch.set_float32_matmul_precision("highest")  # torch may have read its variable already
    torch.backends.cudnn.allow_tf32 = False
    start_megatron(device, dist.get_world_size())
    logging.getLogger("tp_layers").setLevel(logging.WARNING)
    packages = ", ".join(_versions("tp-layers", "torch", "megatron-core", "torch-npu", "triton"))
    say(f"{packages}, Python {platform.python_version()} on {platform.platform()}")
    say(f"native kernels: {native.WHY_MISSING or native.lib.instruction_set()}")
    for rank, description in enumerate(_from_all(describe_device(device))):
        say(f"rank {rank}: {description}")
    failures = 0
    for name in [only] if only else backends():
        opened = _open(backends()[name], device)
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


def _open(kind: type[Backend], device: torch.device) -> Backend | BackendUnavailableError:
    if not kind.runs_on(device):
        return BackendUnavailableError(f"it is for {', '.join(kind.device_types or ())} devices")
    if dist.get_world_size() == 1:
        alone = BackendUnavailableError("one rank has nobody to talk to")
        return kind(group_of(None).communicator.wire, device) if kind.name == "reference" else alone
    return group_of(None).communicator.open(kind, device)


def _from_all(value: str) -> list[str]:
    values = [""] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _run_cases(backend: str, cases: Iterator[Case]) -> int:
    passed = declined = failed = 0
    for name, case in cases:
        problem = ""
        try:
            case()
        except BackendUnavailableError:  # on all ranks: the case is outside this backend's limits
            declined += 1
            continue
        except AssertionError as error:
            problem = " ".join(str(error).split()) or "an assertion failed"
        problems = [f"rank {rank}: {text}" for rank, text in enumerate(_from_all(problem)) if text]
        if problems:
            say(f"  FAILED {backend} {name}, {problems[0]}")
        failed += bool(problems)
        passed += not problems
    say(f"{backend}: available; {passed} passed, {failed} failed, {declined} outside its limits")
    return failed


def _cases(backend: str, device: torch.device) -> Iterator[Case]:
    from tp_layers.recipes.verify.megatron_case import check_megatron

    partial, size = functools.partial, dist.get_world_size()
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for dtype in dtypes if device.type == "npu" else [*dtypes, torch.float64]:
        at = Setting(backend, dtype, device)
        for op in OPS:
            yield f"{op} {dtype}", partial(check_op, at, op, [256] * size, 256, [264] * size)
            uneven = [(37, 0, 300)[rank % 3] for rank in range(size)], 45, [*range(7, 7 + size)]
            yield f"{op} {dtype} uneven", partial(check_op, at, op, *uneven, transposed=False)
            unequal = at, op, [256] * size, 256, [256 + 8 * rank for rank in range(size)]
            yield f"{op} {dtype} unequal local sizes", partial(check_op, *unequal)
            chunked = at._replace(chunks=3), op, [50] * size, 24, [40] * size
            yield f"{op} {dtype} in chunks", partial(check_op, *chunked, bias=False)
        if dtype.itemsize == 2:
            for per, group_size in (("tensor", 0), ("channel", 0), ("group", 32)):
                yield (
                    f"W8A16 {dtype} per {per}",
                    partial(check_w8a16, at, 16, 80, 48, per, group_size),
                )
        for sharded in (True, False):
            mlp = partial(check_mlp, at, (32 * size, 4, 256), 128 * size, sharded)
            yield f"layers {dtype} sequence_parallel={sharded}", mlp
        for route in ROUTES:
            lstm = partial(check_lstm, at, 2 * size, 3, 8, 4 * size + 1, route=route)
            yield f"LSTM {dtype} by {route}", lstm
            padded = partial(lstm, [2, 2 * size, 1], num_layers=2, bidirectional=True, proj_size=3)
            yield f"LSTM {dtype} by {route}, padded, bidirectional, projected", padded
        if dtype == torch.float32 or (dtype == torch.bfloat16 and device.type != "cpu"):
            yield f"Megatron step {dtype}", partial(check_megatron, at)


def _int8_cases(backend: str, device: torch.device) -> Iterator[Case]:
    from tp_layers.recipes.verify.megatron_case import check_megatron

    partial, size = functools.partial, dist.get_world_size()
    uneven = [(37, 0, 130)[rank % 3] for rank in range(size)]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        at = Setting(backend, dtype, device, compress="int8")
        for op in OPS:
            chunked = at._replace(chunks=2), op, [128] * size, 128
            yield f"{op} {dtype} in chunks", partial(check_compressed_op, *chunked)
            yield f"{op} {dtype} uneven", partial(check_compressed_op, at, op, uneven, 100)
        for sharded in (True, False):
            mlp = partial(check_mlp, at, (8 * size, 4, 128), 64 * size, sharded, tolerance=0.06)
            yield f"layers {dtype} sequence_parallel={sharded}", mlp
    if backend != "reference":
        yield "Megatron step", partial(check_megatron, at._replace(dtype=torch.float32))
