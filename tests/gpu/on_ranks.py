"""The steps of `make test-gpu` that every rank runs."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels import BackendUnavailableError, CommunicationError, coc_ops
from tp_layers.kernels.backends.registry import backends
from tp_layers.kernels.comm import codec
from tp_layers.kernels.compute.gemm import LOW_PRECISION
from tp_layers.recipes.launch import say
from tp_layers.recipes.verify.layer_cases import check_mlp
from tp_layers.recipes.verify.op_cases import OPS, check_op
from tp_layers.recipes.verify.setting import Setting

from conformance import check_cases, draw_cases
from int8_checks import DTYPES, check_kernels
from triton_ranks import interpret, opened


def conformance(device):
    # Few cases, because nearly each of them compiles a kernel.
    cases = [draw_cases(dist.get_world_size(), 24 if device.type == "cuda" else 4, LOW_PRECISION)]
    dist.broadcast_object_list(cases)
    for name in (name for name, kind in backends().items() if kind.runs_on(device)):
        passed = 0
        for case in cases[0]:
            with contextlib.suppress(BackendUnavailableError):  # outside its limits, on all ranks
                check_cases(name, [case], "16", device)
                passed += 1
        say(f"{name}: {passed} exact, {len(cases[0]) - passed} outside its limits")
        assert passed == len(cases[0]) or name != "triton"


def triton_under_stress(device):
    on_gpu, rank, size = device.type == "cuda", dist.get_rank(), dist.get_world_size()
    os.environ["TP_LAYERS_WORKSPACE_MB"] = "8" if on_gpu else "0.06"  # so that calls stream
    at, unit = Setting("triton", torch.float16, device), 128 if on_gpu else 8
    if not on_gpu:
        interpret()  # without the self-check, which would stream for minutes
    backend = opened(device)
    if isinstance(backend, BackendUnavailableError):
        raise backend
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
