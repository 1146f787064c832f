"""`make test-gpu` on CPU ranks, in a Python that has only the packages that it may need."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from triton_ranks import FOLDER, needs_triton

ROOT = Path(__file__).parents[2]
BARE = ("torch", "pytest")


def link_packages(names, folder):
    """Those and all that they require."""
    for name in names:
        package = distribution(name)
        tops = {re.split("[/,]", line)[0] for line in package.read_text("RECORD").splitlines()}
        for top in tops - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(package.locate_file(top))
        required = map(Requirement, package.requires or ())
        link_packages([r.name for r in required if not r.marker or r.marker.evaluate()], folder)


def rehearse(folder, arguments, packages=BARE, paths=()):
    link_packages(packages, folder)
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests/support", folder, *paths]))
    # With -S, which the ranks inherit, Python does not see its own site-packages.
    command = [sys.executable, "-S", ROOT / "tests/gpu/run.py", "--device=cpu", "--ranks=2"]
    result = subprocess.run(
        [*command, *arguments.split()],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    verdicts = dict(re.findall(r"^([\w-]+) +\d+ s  (.*)$", result.stdout, re.MULTILINE))
    return result.returncode, verdicts, result.stdout


@pytest.mark.stress
def test_a_failed_self_check_fails_the_default_step(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "from tp_layers.kernels.backends.plain import PlainBackend\n"
        "class Wrong(PlainBackend):\n"
        "    name, trusted = 'wrong', False\n"
        "    def all_gather_matmul(self, call, shard, weight, out, *rest): out.zero_()\n"
    )
    (metadata := tmp_path / "wrong-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: wrong\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tp_layers.backends]\nwrong = wrong:Wrong\n")
    status, verdicts, out = rehearse(tmp_path, "default")
    assert (status, verdicts) == (1, {"default": "FAILED"}), out
    assert "wrong failed its self-check" in out


def test_a_step_and_the_whole_run_end_in_time(tmp_path):
    status, verdicts, out = rehearse(tmp_path, "plain peer --total 1")
    late = {"plain": "FAILED: timed out after 1 s", "peer": "FAILED: no time was left"}
    assert (status, verdicts) == (1, late), out


@needs_triton
@pytest.mark.stress
@pytest.mark.timeout(3600)
def test_every_step_with_triton_interpreted(tmp_path):
    """The interpreter needs numpy, which compiled kernels do not."""
    limits = "--timeout 3000 --total 3000"
    status, verdicts, out = rehearse(tmp_path, limits, (*BARE, "numpy"), [FOLDER])
    assert verdicts.pop("megatron") == "unavailable", out
    assert (status, set(verdicts.values())) == (0, {"passed"}), out
    for backend in ("cuda", "peer"):  # they take equal shards only
        assert re.search(f"{backend} on random shapes: [1-9]", out), out
