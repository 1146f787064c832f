"""The cases for a backend, and running them on all ranks. It needs no package but torch."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from tp_layers.kernels import BackendUnavailableError
from tp_layers.kernels.backends import Backend
from tp_layers.kernels.runtime.group import group_of
from tp_layers.lstm.routes import ROUTES
from tp_layers.recipes.verify.expert_cases import check_experts
from tp_layers.recipes.verify.int8_cases import check_compressed_op
from tp_layers.recipes.verify.layer_cases import check_lstm, check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op, check_w8a16
from tp_layers.recipes.verify.setting import Setting

Case = tuple[str, Callable[[], object]]


class Outcome(NamedTuple):
    """The same on all ranks."""

    passed: int
    declined: int
    failures: list[str]

    def __str__(self) -> str:
        failed = len(self.failures)
        return f"{self.passed} passed, {failed} failed, {self.declined} outside its limits"


def forbid_rounding() -> None:
    """Most cases must be exact. Ranks inherit these variables, which CUDA reads as it starts."""
    # TF32 keeps 10 bits of an fp32 factor, and NVIDIA's containers force it on.
    os.environ.update(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="0", NVIDIA_TF32_OVERRIDE="0")
    os.environ.pop("TP_LAYERS_COMPRESS", None)
    torch.set_float32_matmul_precision("highest")  # torch may have read its variable already
    torch.backends.cudnn.allow_tf32 = False


def open_backend(kind: type[Backend], device: torch.device) -> Backend | BackendUnavailableError:
    if not kind.runs_on(device):
        return BackendUnavailableError(f"it is for {', '.join(kind.device_types or ())} devices")
    if dist.get_world_size() == 1:
        alone = BackendUnavailableError("one rank has nobody to talk to")
        return kind(group_of(None).communicator.wire, device) if kind.name == "reference" else alone
    return group_of(None).communicator.backends.open(kind, device)


def run_cases(cases: Iterable[Case]) -> Outcome:
    wire = group_of(None).communicator.wire
    passed = declined = 0
    failures = []
    for name, case in cases:
        problem = None
        try:
            case()
        except BackendUnavailableError:  # on all ranks: the case is outside this backend's limits
            declined += 1
            continue
        except AssertionError as error:
            problem = " ".join(str(error).split()) or "an assertion failed"
        if objection := wire.first_objection(name, problem):
            failures.append(f"{name}, {objection}")
        else:
            passed += 1
    return Outcome(passed, declined, failures)


def exact_cases(backend: str | None, device: torch.device) -> Iterator[Case]:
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
        tokens = [(70, 0, 33)[rank % 3] for rank in range(size)]
        yield f"experts {dtype}", partial(check_experts, at, [96] * size, 2 * size)
        skewed = at._replace(chunks=2), tokens, 2 * size + 1
        yield f"experts {dtype} uneven", partial(check_experts, *skewed, favoured=3, stacked=True)
        for route in ROUTES:
            lstm = partial(check_lstm, at, 2 * size, 3, 8, 4 * size + 1, route=route)
            yield f"LSTM {dtype} by {route}", lstm
            padded = partial(lstm, [2, 2 * size, 1], num_layers=2, bidirectional=True, proj_size=3)
            yield f"LSTM {dtype} by {route}, padded, bidirectional, projected", padded


def int8_cases(backend: str, device: torch.device) -> Iterator[Case]:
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
        experts = partial(check_experts, at, uneven, 2 * size, width=128, tolerance=0.06)
        yield f"experts {dtype}", experts
