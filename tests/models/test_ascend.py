"""Megatron on Ascend without MindSpeed, against a stand-in for torch_npu."""

import importlib.util
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tp_layers.models import ascend

import ascend_on_cpu
from megatron_models import on_cpu_only
from pretrain import GPT_FLAGS, launch, logged_numbers
from ranks import on_ranks

pytestmark = on_cpu_only

# What the two modules that are not in megatron-core 0.16's wheel do on the way to training.
UTILS = """
import torch, triton
def get_device_arch_version(): return torch.cuda.get_device_properties(torch.device("cuda:0")).major
"""
FUSED_KERNELS = "def load(args): raise FileNotFoundError('nvcc')"

PROGRAM = """
import ascend_on_cpu, numpy, torch, torch.distributed as dist
ascend_on_cpu.install()
from tp_layers.models.prepare import prepare_megatron
prepare_megatron("npu")

from megatron.legacy import fused_kernels
from megatron.training import utils
fused_kernels.load(None)
assert utils.get_device_arch_version() >= 10 and not hasattr(torch, "cuda_on_cpu")

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1, dtype=torch.float64))
from tp_layers.recipes.parallel import start_megatron
from unittest import mock
with mock.patch("tp_layers.recipes.parallel.prepare_megatron"):  # its tensors say "cpu"
    start_megatron(torch.device("cpu"), tp=1)
from tp_layers.models import patch_megatron
from tp_layers.models.lm.build import build_model
from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.train.engine import Engine, runtime_of

patch_megatron()
shape = ModelConfig("gpt", layers=1, width=16, heads=2, positions=8, vocab_size=16)
recipe = Recipe(shape, context=8, batch=2, warmup=0, lr=0.01, tp=1, dtype="bf16")
engine = Engine(build_model(shape, runtime_of(recipe), torch.device("cpu"), weights=0), recipe)
first, second = (engine.step(n, numpy.arange(18).reshape(2, 9) % 16) for n in (1, 2))
assert second.loss < first.loss and first.grad_norm > 0
assert torch.ones(1).type(torch.ones(1).half().type()).dtype == torch.half
"""

needs_cpu_build = pytest.mark.skipif(
    torch.version.cuda is not None, reason="a CUDA build calls the driver behind the stand-in"
)


@needs_cpu_build
def test_a_16_bit_model_trains(tmp_path):
    for package, file, source in (
        ("training", "utils.py", UTILS),
        ("legacy", "fused_kernels.py", FUSED_KERNELS),
    ):
        (folder := tmp_path / "megatron" / package).mkdir(parents=True)
        (folder / "__init__.py").touch()
        (folder / file).write_text(source)
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@on_ranks(2)
def test_fp64_is_all_reduced_exactly():
    ops = [getattr(dist.ReduceOp, name) for name in ("MIN", "MAX", "SUM", "PRODUCT")]
    times = torch.tensor([[1.7e9 + 0.25, -3.5], [1e-300, 2]], dtype=torch.float64).T
    times = times * (1 + dist.get_rank() * 1e-12)
    wanted = [times.contiguous() for _ in ops]
    for op, tensor in zip(ops, wanted, strict=True):
        dist.all_reduce(tensor, op)
    with mock.patch.dict(vars(dist)), mock.patch.object(torch.Tensor, "is_cuda", True):
        ascend_on_cpu.refuse_what_hccl_refuses()
        with pytest.raises(RuntimeError, match="Unsupported data type"):
            dist.all_reduce(times)
        ascend._all_reduce_fp64_on_the_host()
        for op, tensor in zip(ops, wanted, strict=True):
            blocking, started, scalar = times.clone(), times.clone(), times[0, 0].clone()
            assert dist.all_reduce(blocking, op) is None
            dist.all_reduce(started, op=op, group=dist.group.WORLD, async_op=True).wait()
            dist.all_reduce(scalar, op)
            assert blocking.equal(tensor) and started.equal(tensor) and scalar == tensor[0, 0]


# The newest wheel has `pretrain`, and no script that calls it.
PRETRAIN = """
import torch
from megatron.core.datasets import utils
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, pretrain

utils.compile_helpers = lambda: None  # the wheel has them built, and no Makefile

def datasets(sizes, **options):
    tokens = torch.arange(64 * 33).view(64, 33) % 17
    return [torch.utils.data.Subset(tokens, range(64))] * 3
datasets.is_distributed = True

def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(32).expand(len(tokens), -1)
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:].contiguous())
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()[None]})

config = argument_utils.pretrain_cfg_container_from_args(arguments.parse_and_validate_args())
global_vars.set_run_config(config)
pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
"""


@needs_cpu_build
def test_the_real_pretrain(request, tmp_path):
    if checkout := request.config.getoption("--megatron-lm"):
        script = checkout.resolve() / "pretrain_gpt.py"
    elif importlib.util.find_spec("megatron.training"):
        script = tmp_path / "pretrain_gpt.py"
        script.write_text(PRETRAIN)
    else:
        pytest.skip("this megatron-core has no megatron.training: pass --megatron-lm=CHECKOUT")
    flags = GPT_FLAGS, "--bf16"
    log = launch(script, *flags, "--use-coc", command="ascend_on_cpu")
    assert "9 layers fused" in log and "runs on the CPU" not in log
    wanted = logged_numbers(launch(script, *flags))
    assert len(wanted) == 10 and logged_numbers(log) == pytest.approx(wanted, rel=2e-2)
