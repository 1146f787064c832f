import os
import subprocess
from pathlib import Path

import pytest
import torch

import preload  # noqa: F401 (tests import Megatron, which must be on the CPU by then)
import ranks

for name in [name for name in os.environ if name.startswith("TP_LAYERS_")]:
    del os.environ[name]
torch.set_num_threads(1)  # on busy cores, threads spend a tiny op waiting for each other


def pytest_addoption(parser):
    parser.addoption(
        "--stress",
        action="store_true",
        help="run every variant, and the soak and kills at full size",
    )
    parser.addoption("--megatron-lm", type=Path, help="a Megatron-LM checkout, for pretrain_gpt.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("stress") and not item.config.getoption("--stress"):
        pytest.skip("a slow variant, for --stress")


@pytest.fixture
def stress(request):
    return request.config.getoption("--stress")


@pytest.fixture
def tmpfs(tmp_path):
    def mount(options):
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", tmp_path]).returncode:
            pytest.skip("mounting needs root")
        return tmp_path

    yield mount
    subprocess.run(["umount", "--lazy", "--quiet", tmp_path])


def pytest_sessionfinish():
    ranks.close_pool()
