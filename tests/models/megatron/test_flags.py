import argparse
import re
import subprocess
import sys
from types import ModuleType
from unittest import mock

import pytest

from tp_layers.models import add_arguments
from tp_layers.models.megatron.cli import flags

from commands import COMMAND, run
from megatron_models import on_cpu_only
from pretrain import GPT_FLAGS, launch, logged_numbers


@pytest.fixture
def patch():
    with mock.patch.object(flags, "patch_megatron") as patch:
        yield patch


def parse(line, *own_flags):
    parser = argparse.ArgumentParser()
    for flag in own_flags:
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--transformer-impl", default="local")
    return add_arguments(add_arguments(parser)).parse_args(line.split())


@pytest.mark.parametrize(
    "line, options",
    [
        ("", None),
        ("--coc-parallel-num 4", None),
        ("--use-coc", {}),
        (
            "--use-coc --coc-backend pipeline --coc-parallel-num 4",
            {"backend": "pipeline", "chunks": 4},
        ),
        ("--coc-keep-gathered --use-coc", {"keep_gathered": True}),
        ("--use-ascend-coc --coc-parallel-num 2 --coc-mode 2", {"chunks": 2}),
        ("--use-ascend-coc --coc-parallel-num 2 --coc-fused-kernel", {}),
        ("--use-ascend-mc2", {}),
        ("--use-coc --coc-compress int8", {"compress": "int8"}),
        ("--use-ascend-coc --coc-mode 1", {"backend": "reference"}),
        ("--use-ascend-coc --coc-mode 0", None),
    ],
)
def test_parsing_is_enough(patch, line, options):
    parse(line)
    defaults = {"backend": None, "chunks": None, "compress": None, "keep_gathered": False}
    assert patch.call_args_list == ([] if options is None else [mock.call(**defaults | options)])


def test_beside_mindspeed(patch, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mindspeed", ModuleType("mindspeed"))
    add_arguments(argparse.ArgumentParser()).add_argument("--coc-mode")  # it may register later
    parse("--use-ascend-mc2", "--use-ascend-mc2")
    assert not patch.called
    with pytest.raises(SystemExit):
        parse("--use-coc --use-ascend-mc2", "--use-ascend-mc2")
    assert "beside MindSpeed's own --use-ascend-mc2" in capsys.readouterr().err


def test_local_is_chosen_only_without_transformer_engine(patch, monkeypatch):
    line = "--use-coc --transformer-impl transformer_engine"
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    assert parse(line).transformer_impl == "local"
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", ModuleType("pytorch"))
    assert parse(line).transformer_impl == "transformer_engine" and patch.call_count == 2


@pytest.mark.parametrize("steps", ["0", "-1", "few"])
def test_compare_takes_a_number_of_steps(capsys, steps):
    with pytest.raises(SystemExit):
        parse(f"--coc-compare={steps}")
    assert "expected a number of steps" in capsys.readouterr().err


SCRIPT = """
import argparse, torch, torch.distributed as dist
import beside, megatron_models, tp_layers

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
steps = parser.parse_args().steps
assert __name__ == "__main__" and beside.ones().cuda().device == torch.ones(1, device="cuda").device
dist.init_process_group("gloo")
megatron_models.start()
loss = megatron_models.train(megatron_models.build(), steps)[-1, 0]
print(f"loss {loss:.4f} fused {bool(tp_layers.stats())};")
dist.barrier()
dist.destroy_process_group()
"""


@on_cpu_only
def test_an_unchanged_script_with_and_without_the_flag(tmp_path):
    (script := tmp_path / "pretrain.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text(
        "import torch\ndef ones(): return torch.ones(1, device='cuda')"
    )
    keep_our_path = "import sys; sys.path.insert(0, '')"  # `run` replaces the first entry
    stock = run("run", script, "--steps 2", ranks=2, prepare=keep_our_path).ok()
    fused = launch(script, "--use-coc --steps 2")
    (loss,) = set(re.findall(r"loss (\S+) fused False;", stock))
    assert fused.count(f"loss {loss} fused True;") == 2
    assert fused.count("runs on the CPU") == fused.count("on backend shm, 9 layers fused") == 1


MIXTRAL = """
--num-experts 4 --moe-router-topk 2 --expert-model-parallel-size 2 --expert-tensor-parallel-size 1
--moe-token-dispatcher-type alltoall --moe-router-load-balancing-type aux_loss
--moe-aux-loss-coeff 1e-2 --swiglu --disable-bias-linear --normalization RMSNorm
--position-embedding-type rope --untie-embeddings-and-output-weights --use-distributed-optimizer
--overlap-grad-reduce --overlap-param-gather
"""


@pytest.mark.parametrize("flags, fused_layers", [("", 9), (MIXTRAL, 7)], ids=["gpt", "mixtral"])
def test_the_real_pretrain_gpt(request, flags, fused_layers):
    if (checkout := request.config.getoption("--megatron-lm")) is None:
        pytest.skip("pass --megatron-lm=CHECKOUT")
    script = checkout.resolve() / "pretrain_gpt.py"
    logs = [launch(script, GPT_FLAGS, flags, flag) for flag in ("", "--use-coc")]
    stock, fused = map(logged_numbers, logs)
    assert len(stock) == 10 and fused == pytest.approx(stock, rel=1e-3)
    assert [f"{fused_layers} layers fused" in log for log in logs] == [False, True]


def test_megatron_on_cpu_leaves_torch_alone():
    program = """
import sys, torch
from tp_layers.models import enable_megatron_on_cpu, patch_megatron
assert "megatron" not in sys.modules
def snapshot():
    return dict(vars(torch.cuda)), torch.zeros, torch.Tensor.cuda, torch.Tensor.type, torch.compile
before = snapshot()
enable_megatron_on_cpu()
import megatron.core
assert all(vars(torch.cuda)[name] is value for name, value in before[0].items())
assert snapshot()[1:] == before[1:]
graphs = []
record = lambda graph, _: graphs.append(graph) or graph
torch.compile(lambda x: x + 1, backend=record)(torch.ones(1))
assert graphs
"""
    subprocess.run([*COMMAND[:2], "-c", program], check=True)
