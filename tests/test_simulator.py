"""What the layers launch on a GPU. The checks run in a process of their own, on stock Megatron."""

import ast
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from ranks import slow

SOURCE = ast.parse((Path(__file__).parent / "support/simulator/checks.py").read_text())
CHECKS = [f.name for f in SOURCE.body if getattr(f, "name", "").startswith("check_")]


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", [slow(c) if "planted" in c else c for c in CHECKS])
def test_on_a_simulated_gpu(process, name):
    process.submit(exec, f"from simulator import checks; checks.{name}()").result()
