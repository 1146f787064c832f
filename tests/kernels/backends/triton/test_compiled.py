"""The kernels as Triton compiles them for each GPU, from the launches of the real schedules."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.kernels.backends.triton.tiles import ARCHITECTURES, Machine
from tp_layers.kernels.comm.call import Call
from tp_layers.kernels.compute.reduce import WeightGradient

from ranks import run_ranks
from triton_ranks import import_triton, lone_workspace, needs_triton

pytestmark = needs_triton
RANKS = 8
# The instruction for tensor cores, the one that loads ahead, and a program's shared memory in KiB.
GPUS = {
    "sm_80": ("mma.sync.aligned.m16n8k16", "cp.async.cg", 163),
    "sm_86": ("mma.sync.aligned.m16n8k16", "cp.async.cg", 99),
    "sm_90": ("wgmma.mma_async", "cp.async.bulk.tensor", 227),
    "sm_100": ("tcgen05.mma", "cp.async.bulk.tensor", 227),
}
GEMMS = {"gather_matmul_kernel", "matmul_scatter_kernel"}
SIGNALLING = {"begin_round_kernel", "matmul_scatter_kernel"}


class Compiler:
    """Stands in for the driver: a launch compiles its kernel, and runs nothing."""

    def __init__(self, gpu):
        self.gpu, self.kernels = gpu, {}

    def get_current_device(self):
        return self.gpu  # Triton keeps each device's kernels apart

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", int(self.gpu.removeprefix("sm_")), 32)

    def compiling(self):
        from triton.runtime import JITFunction, driver

        run = JITFunction.run

        def compile_only(function, *arguments, warmup, **options):
            kernel = run(function, *arguments, warmup=True, **options)
            self.kernels[kernel.hash] = kernel

        driver.set_active(self)
        return mock.patch.object(JITFunction, "run", compile_only)

    def run(self, tiles, splits, width, dtype=torch.bfloat16, every_variant=False):
        from tp_layers.kernels.backends.triton import schedules

        machine = Machine(ARCHITECTURES[self.gpu]._replace(tiles=(tiles,)), programs=130)
        space = lone_workspace(machine, RANKS, 4 << 20, "cpu")
        call = Call("op", dtype, splits, width)
        whole, shard, weight = (
            torch.empty(rows, width, dtype=dtype) for rows in (sum(splits), splits[1], width)
        )
        main_grad = mock.create_autospec(WeightGradient, instance=True)
        bias = weight[0]
        with self.compiling():
            schedules.all_gather_matmul(space, call, shard, weight.T, whole, bias, None)
            schedules.column_backward(space, call, whole, weight, shard, shard, main_grad)
            if every_variant or tiles == ARCHITECTURES[self.gpu].tiles[-1]:
                for chunks in (None, 2):
                    reducing = call._replace(chunks=chunks)
                    schedules.matmul_all_reduce(space, reducing, whole, weight, whole, None)
            if every_variant:
                schedules.matmul_reduce_scatter(space, call, whole, weight.T, shard, bias)
                schedules.all_gather_matmul(space, call, shard, weight, whole, None, None)


def stack_bytes(kernel):
    """Registers that do not fit go to the stack."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def check_kernel(kernel, gpu, aligned):
    tensor_cores, loading_ahead, shared_kib = GPUS[gpu]
    name, ptx = kernel.name, kernel.asm["ptx"]
    what = f"{name} for {gpu}, {kernel.src.constants}"
    assert stack_bytes(kernel) == 0, what
    assert kernel.metadata.shared <= shared_kib << 10, what
    assert (tensor_cores in ptx) == (name in GEMMS), what
    assert ("st.release.sys" in ptx) == (name in SIGNALLING), what
    assert "ld.global.nc" not in ptx, what  # that cache does not notice a peer's writes
    if name == "matmul_scatter_kernel":
        assert re.search(r"atom\.global\.sys\.acq_rel\.add", ptx), what
    else:
        assert "ld.acquire.sys" in ptx and "%globaltimer" in ptx and "trap;" in ptx, what
        assert ("fence.proxy.async.global" in ptx) == ("cp.async.bulk.tensor" in ptx), what
    if aligned and name not in ("begin_round_kernel", "wait_for_rows_kernel"):
        assert (loading_ahead in ptx) == (name in GEMMS), what
        assert "st.global.v" in ptx and "st.global.b16" not in ptx, what  # wide stores only


def check_int8_kernels(gpu, dtype):
    from tp_layers.kernels.compute.triton import int8

    with (compiler := Compiler(gpu)).compiling():
        for count, rows in ((1, 1), (7, 48), (2, 999)):
            values = torch.empty(rows, 512, dtype=dtype)
            terms = torch.empty(count, rows, 528, dtype=torch.int8)
            int8.pack(values, terms[0])
            int8.unpack(terms, values, values, values[0])
    packing, unpacking = compiler.kernels.values()  # a new length compiles nothing
    for kernel in (packing, unpacking):
        ptx, what = kernel.asm["ptx"], f"{kernel.name} for {gpu}, {dtype}"
        assert stack_bytes(kernel) == 0, what
        assert "mma" in ptx or (kernel is packing and dtype == torch.float32), what
        assert "st.global.v" in ptx and not re.search(r"(ld|st)\.global\.b8", ptx), what


def compile_share(stress):
    os.environ["TRITON_CACHE_DIR"] = str(Path(sys.prefix, "triton-cache"))
    import_triton()
    gpus = GPUS if stress else ["sm_80", "sm_90", "sm_100"]
    cases = [(gpu, tiles, 256) for gpu in gpus for tiles in ARCHITECTURES[gpu].tiles]
    cases += [(gpu, ARCHITECTURES[gpu].tiles[-1], 77) for gpu in (gpus if stress else ["sm_90"])]
    for gpu in list(gpus)[dist.get_rank() :: dist.get_world_size()]:
        for dtype in [torch.bfloat16, torch.float16, torch.float32][: 3 if stress else 1]:
            check_int8_kernels(gpu, dtype)
    names = set()
    for gpu, tiles, width in cases[dist.get_rank() :: dist.get_world_size()]:
        compiler = Compiler(gpu)
        for dtype in [torch.bfloat16, torch.float16][: 1 + stress]:
            compiler.run(tiles, (8,) * RANKS, width, dtype, every_variant=stress)
        for kernel in compiler.kernels.values():
            check_kernel(kernel, gpu, aligned=width % 16 == 0)
        names |= {(gpu, kernel.name) for kernel in compiler.kernels.values()}

        if tiles == ARCHITECTURES[gpu].tiles[-1] or stress:
            compiled = set(compiler.kernels)
            for splits in [(1,) * RANKS, (16, 0, 1, 33, 0, 7, 2, 64), (0, 1) * 4, (999,) * RANKS]:
                compiler.run(tiles, splits, width, every_variant=stress)
            assert set(compiler.kernels) == compiled, "a new length compiled a kernel again"
    return names


@pytest.mark.timeout(1800)
def test_the_kernels_compile_well_for_every_gpu_and_once_for_all_lengths(stress):
    names = set.union(*run_ranks(2, compile_share, fresh=True, timeout=1700, stress=stress))
    for gpu in ("sm_80", "sm_90", "sm_100"):
        assert len({name for its_gpu, name in names if its_gpu == gpu}) == 6
