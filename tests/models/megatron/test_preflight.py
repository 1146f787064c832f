"""The one message before training."""

import argparse
import re
import sys
from types import ModuleType
from unittest import mock

import pytest
from megatron.core.transformer.enums import AttnBackend

from tp_layers.models.megatron import installed
from tp_layers.models.megatron.cli import preflight

DEFAULTS = {"transformer_impl": "local", "tensor_model_parallel_size": 2, "train_iters": 9}


@pytest.fixture
def machine(monkeypatch):
    def equip(device="cpu", libraries=()):
        monkeypatch.setattr(preflight, "best_device_type", lambda: device)
        monkeypatch.setattr(installed, "can_import", lambda name: name.startswith(libraries))

    equip()
    return equip


def found(fuses=True, **args):
    return {
        f.flag: f.stops for f in preflight.findings(argparse.Namespace(**DEFAULTS | args), fuses)
    }


@pytest.mark.parametrize(
    "args, wanted",
    [
        ({}, {}),
        ({"fp8": "hybrid"}, {"--fp8-format": False}),
        ({"moe_grouped_gemm": True, "num_experts": 2}, {"--moe-grouped-gemm": True}),
        ({"profile": True}, {"--profile": True}),
        ({"profile": True, "use_pytorch_profiler": True, "tensorboard_dir": "x"}, {}),
        ({"use_megatron_fsdp": True}, {"--use-megatron-fsdp": True}),
        ({"context_parallel_size": 2}, {"--context-parallel-size": True}),
        ({"tp_comm_overlap": True}, {"--tp-comm-overlap": True}),
        ({"tensor_model_parallel_size": 1}, {"--use-coc": False}),
        ({"coc_compare": 3}, {}),
        ({"coc_compare": 4}, {"--coc-compare": True}),
        ({"fuses": False, "coc_backend": "pipeline"}, {"--coc-backend": False}),
    ],
)
def test_on_a_cpu(machine, args, wanted):
    assert found(**args) == wanted


def test_with_gpus_and_transformer_engine_nothing_stops(machine):
    machine("cuda", ("transformer_engine",))
    args = {"transformer_impl": "transformer_engine", "context_parallel_size": 2, "fp8": "hybrid"}
    args |= {"profile": True, "use_megatron_fsdp": True, "moe_grouped_gemm": True, "num_experts": 2}
    assert found(fuses=False, **args) == {}
    assert list(found(**args).values()) == [False]  # the FP8 layers are not fused
    assert found(**args, coc_compare=1, cuda_graph_impl="local")["--coc-compare"]


def test_beside_mindspeed_only_our_own_options_need_our_flag(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspeed", ModuleType("mindspeed"))
    ours = {"coc_backend": "shm", "coc_compress": "int8", "coc_keep_gathered": True}
    flags = found(fuses=False, coc_parallel_num=2, coc_mode=2, **ours)
    assert list(flags) == ["--coc-backend", "--coc-compress", "--coc-keep-gathered"]


def test_bert(machine, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["Megatron-LM/pretrain_bert.py"])
    assert found(mock_data=True) == {"--mock-data": True}
    assert found(attention_backend=AttnBackend.flash) == {"--attention-backend": True}
    assert found() == {}


def test_one_message_names_them_all_with_their_cures(machine):
    args = {"transformer_impl": "transformer_engine", "fp8": "hybrid", "coc_backend": "shm"}
    with mock.patch.object(preflight, "say_once") as said:
        preflight.check(parsed := argparse.Namespace(**args), fuses=False)
    (((message,), _),) = said.call_args_list
    assert parsed.transformer_impl == "local"
    assert re.findall(r"(--\S+).* is ignored", message) == [
        *("--transformer-impl", "--coc-backend", "--fp8-format")
    ]
    with pytest.raises(SystemExit, match=r"(?s)--profile cannot work.*Add --use-pytorch.*--fp8"):
        preflight.check(argparse.Namespace(**args, profile=True), fuses=False)
