"""The steps of `make test-gpu`. Every rank runs each, and an exception fails it."""

import functools
import os
import random
import time

import pytest
import torch
import torch.distributed as dist

from tp_layers import stats
from tp_layers.kernels import BackendUnavailableError, CommunicationError, coc_ops
from tp_layers.kernels.backends import registry
from tp_layers.kernels.comm import codec
from tp_layers.kernels.compute.gemm import LOW_PRECISION
from tp_layers.kernels.errors import SelfCheckError
from tp_layers.recipes.verify.cases import exact_cases, int8_cases, open_backend, run_cases
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from int8_checks import DTYPES, check_kernels
from triton_ranks import interpret


class UnavailableError(Exception):
    """This host cannot run the step. All ranks raise it together."""


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def checked_backend(name, device):
    """Anywhere else a failed self-check only moves the work to another backend."""
    opened = open_backend(registry.backend_named(name), device)
    assert not isinstance(opened, SelfCheckError), f"{name} failed its self-check: {opened}"
    if isinstance(opened, BackendUnavailableError):
        raise UnavailableError(f"{name}: {opened}")
    assert not opened.failed_ops, f"{name} failed its self-check: {opened.failed_ops}"
    return opened


def require_passing(name, cases):
    outcome = run_cases(cases)
    say(f"{name}: {outcome}")
    assert not outcome.failures, "\n".join(outcome.failures)
    assert outcome.passed, f"{name} took no case"


def random_shapes(backend, device):
    """Each op with equal shards, which some backends need, and with unequal ones."""
    draw, size = random.Random(0), dist.get_world_size()
    # Few, because nearly each of them compiles a Triton kernel.
    for index in range((4 if device.type == "cuda" else 2) * len(OPS)):
        op = OPS[index // 2 % len(OPS)]
        at = Setting(backend, draw.choice(LOW_PRECISION), device)
        splits = [draw.choice((0, draw.randint(1, 400))) for _ in range(size)]
        if index % 2 == 0:
            splits = [draw.randint(1, 400)] * size
        shared, *local = (draw.randint(1, 150) for _ in range(1 + size))
        sizes = splits, shared, local, draw.random() < 0.5
        yield f"{op} {at.dtype} {sizes}", functools.partial(check_op, at, op, *sizes)


def default(device):
    """What a user gets who names no backend: on a GPU, the winner of a timing."""
    for kind in (k for k in registry.backends().values() if k.automatic and k.runs_on(device)):
        try:
            checked_backend(kind.name, device)
        except UnavailableError as reason:
            say(f"it does without {reason}")
    require_passing("default", exact_cases(None, device))
    say(f"it used {', '.join(sorted({backend for _, backend in stats()}))}")


def named(backend, device):
    opened = checked_backend(backend, device)
    require_passing(backend, exact_cases(backend, device))
    require_passing(f"{backend} on random shapes", random_shapes(backend, device))
    if opened.compresses:
        require_passing(f"{backend} with int8", int8_cases(backend, device))


def megatron(device):
    try:
        from tp_layers.recipes.parallel import start_megatron

        start_megatron(device, dist.get_world_size())
        from tp_layers.recipes.verify.megatron_case import check_megatron
    except ModuleNotFoundError as error:
        raise UnavailableError(f"it needs the package's dependencies ({error})") from error
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    check_megatron(Setting(None, dtype, device))
    say("three steps match stock Megatron's")
    os.environ["TP_LAYERS_SCHEDULE"] = "stretch"
    check_megatron(Setting(None, dtype, device))
    say("so do three with overlap across layers")


def triton_under_stress(device):
    on_gpu, rank, size = device.type == "cuda", dist.get_rank(), dist.get_world_size()
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "8" if on_gpu else "0.06"  # so that calls stream
    at, unit = Setting("triton", torch.float16, device), 128 if on_gpu else 8
    if not on_gpu:
        interpret()  # without the self-check, which would stream for minutes
    backend = checked_backend("triton", device)
    if on_gpu:
        backend._memory._shares_gpu = False  # copy beside the kernels, as between GPUs
    for op in OPS:
        splits = [(17 * unit + 1, 0, 9 * unit)[peer % 3] for peer in range(size)]
        check_op(at, op, splits, 8 * unit, [6 * unit] * size)
    check_mlp(at, (4 * unit + 1, 4, 4 * unit), 4 * unit * size)
    say("large calls: exact")

    # The host runs ahead here, so only the protocol keeps the ranks' kernels in order.
    identity, wrong = torch.eye(64, device=device).half(), torch.zeros((), device=device)
    ranks = torch.arange(size, device=device)

    def step(number, rows):
        shard = (number + rank).expand(rows, 64).contiguous()
        whole = shard.new_empty(size * rows, 64)
        coc_ops.all_gather_matmul(shard, identity, whole, backend="triton")
        wrong.add_((whole.view(size, -1) != number + ranks[:, None]).any())
        coc_ops.matmul_reduce_scatter(whole, identity, shard, backend="triton")
        wrong.add_((shard != size * (number + rank)).any())
        total = coc_ops.matmul_all_reduce(whole, identity, whole.clone(), backend="triton")
        wrong.add_((total != size * whole).any())

    number, graph = torch.zeros((), device=device).half(), None
    step(number, 8)
    if on_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(number, 8)
    for index in range(200 if on_gpu else 6):
        if index % 13 == rank:
            time.sleep(0.05)
        number.fill_(index % 50)
        if graph is not None and index % 3:
            graph.replay()
        else:
            step(number, 1 + index % 40)
    assert not wrong.item(), f"{wrong.item():.0f} results were wrong"
    say("changing lengths and late ranks" + ", between replays of a graph" * on_gpu + ": exact")


def int8_kernels(device):
    for dtype in DTYPES:
        check_kernels(codec._checked_triton_kernels(device, dtype), dtype, device)
    say("the format is kept in every dtype")


def lost_peer(device):
    """Each rank exits by itself, since the group is of no more use."""
    checked_backend("triton", device)
    a, b, out = (torch.ones(rows, 16, device=device).half() for rows in (2, 16, 4))
    coc_ops.all_gather_matmul(a, b, out, backend="triton")
    dist.barrier()
    assert out.eq(16).all()
    if dist.get_rank() == 1:
        time.sleep(8)  # and keeps its memory mapped
        os._exit(0)
    os.environ["TP_LAYERS_TIMEOUT"] = "2"
    with pytest.raises(RuntimeError):  # CUDA's own, after the trap
        coc_ops.all_gather_matmul(a, b, out, backend="triton")
        out.cpu()
    with pytest.raises(CommunicationError, match="timed out after 2 s waiting for rank 1"):
        coc_ops.all_gather_matmul(a, b, out, backend="triton")
    print("the error names it", flush=True)
    os._exit(0)
