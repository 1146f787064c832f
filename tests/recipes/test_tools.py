"""verify, bench, and a job on two hosts."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tp_layers.recipes.bench.report import summarize
from tp_layers.recipes.bench.timing import Measurement
from tp_layers.recipes.verify.layer_cases import TOLERANCES
from tp_layers.recipes.verify.setting import expect

from commands import SMALL, metrics, run, words
from ranks import slow

ROOT = Path(__file__).parents[2]
ONE_ROUND = "from tp_layers.recipes.bench import timing; timing._FEWEST_ROUNDS = 1"


def test_verify_passes_and_explains_what_is_unavailable(stress):
    """The backends have the same cases, so without --stress each takes a different quarter."""
    prepare = """
import itertools, os
from tp_layers.recipes.verify import command
os.environ["TP_LAYERS_COMPRESS"] = "int8"  # a job's setting must not reach the exact cases
run_cases, turns = command._run_cases, itertools.cycle([0, 1, 1, 2, 2, 3, 0])
command._run_cases = lambda name, cases: run_cases(name, list(cases)[next(turns) :: 4])
"""
    out = run("verify", ranks=2, prepare=None if stress else prepare).ok()
    assert "cuda: unavailable (it is for cuda devices)" in out and "megatron-core" in out
    passed = re.findall(r"(.*): available; [1-9]\d* passed, 0 failed, 0 outside", out)
    compressing = ("pipeline", "plain", "reference")
    assert passed == ["shm", *(name + kind for name in compressing for kind in ("", " with int8"))]


def test_verify_does_not_take_zero_for_a_small_gradient():
    wanted, tolerance = torch.full((3,), 0.01), TOLERANCES[torch.bfloat16]
    expect("gradient", wanted.bfloat16(), wanted, tolerance)
    with pytest.raises(AssertionError, match="gradient"):
        expect("gradient", torch.zeros(3), wanted, tolerance)


def installed(folder, source):
    """Python source that installs `source` as another package's backend."""
    (folder / "my_backend.py").write_text(source)
    (info := folder / "my_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tp_layers.backends]\nmine = my_backend:MyBackend\n")
    return f"import sys; sys.path.append({str(folder)!r})"


@pytest.mark.parametrize(
    "plant, verdict",
    [
        ("", "mine: available; [1-9]\\d passed, 0 failed"),
        ("out += 1", r"mine: FAILED \(rank 0: its matmul_all_reduce differs"),
        slow("out += out.dtype.itemsize == 8", "FAILED mine matmul_all_reduce torch.float64"),
    ],
)
def test_the_docs_backend_passes_and_a_planted_fault_does_not(tmp_path, plant, verdict):
    page = (ROOT / "docs/reference/kernels.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (source,) = (block for block in blocks if "class MyBackend" in block)
    result = run(
        "verify --backend mine", ranks=2, prepare=installed(tmp_path, f"{source}        {plant}\n")
    )
    assert result.status == bool(plant) and re.search(verdict, result.out), result


@pytest.mark.parametrize(
    "suite, shape, rows, baselines",
    [
        ("ops", "8x4x6", 3, {"torch", "collective", "serial"}),
        ("mlp", "8x4x6", 1, {"torch", "collective", "dtensor"}),
        ("lstm", "3x2x6", 1, {"torch", "collective", "torch-fp32"}),
        ("step", "8x2x16", 1, {"torch", "collective"}),
        slow("moe", "8x2x16", 4, {"torch", "stock-moe"}),
        slow(
            "transformers", "8x2x16", 1, {"torch", "dtensor", "plain", "torch-gemm", "collective"}
        ),
    ],
)
def test_bench_writes_a_table_json_and_a_plot(tmp_path, suite, shape, rows, baselines):
    line = "bench", suite, "--dtypes bf16 --layers 1 --seconds 0 --shapes", shape, "--out", tmp_path
    out = run(*line, ranks=2, prepare=ONE_ROUND).ok()
    found = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert len(found) == out.count(shape) == rows and (tmp_path / "bench.png").exists()
    assert all(row["backend"] == "shm" and row["speedup"].keys() == baselines for row in found)


def test_the_figures_follow_from_the_times():
    times = {"ours": 11, "gemm": 10, "serial": 14, "torch": 22}
    row = summarize({name: Measurement([t, 2 * t, 3 * t], None) for name, t in times.items()})
    assert (row["speedup"]["torch"], row["over_gemm"], row["hidden"]) == pytest.approx(
        (2, 1.1, 0.75)
    )


@pytest.mark.parametrize("has_bf16", [False, True])
def test_bench_defaults_to_a_dtype_where_torch_is_a_fair_baseline(tmp_path, has_bf16):
    prepare = "from tp_layers.recipes.bench import command; "
    prepare += f"command.cpu_must_widen = lambda dtype: dtype.itemsize == 2 and {not has_bf16}"
    line = "bench mlp --variants gemm --seconds 0 --shapes 8x4x6 --out"
    out = run(line, tmp_path, ranks=2, prepare=prepare).ok()
    (row,) = json.loads((tmp_path / "bench.json").read_text())["rows"]
    assert row["dtype"] == ("bf16" if has_bf16 else "fp32")
    assert ("no bf16 instructions" in out) != has_bf16


def on_two_hosts(rate, *command, cwd, python=sys.executable):
    if not shutil.which("ip") or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    line = words(ROOT / "scripts/two_hosts.sh", rate, *command)
    subprocess.run(line, check=True, env={**os.environ, "PYTHON": str(python)}, cwd=cwd)


def test_two_hosts_have_a_slow_link_and_their_own_memory_and_leave_nothing(tmp_path):
    report = "ip netns identify; stat -c %d /dev/shm; tc qdisc show dev wire"
    (probe := tmp_path / "probe").write_text(f"#!/bin/sh\n({report}) > $$.txt")
    probe.chmod(0o755)
    on_two_hosts("1gbit", cwd=tmp_path, python=probe)
    reports = [file.read_text().splitlines() for file in tmp_path.glob("*.txt")]
    names, memories, links = zip(*reports, strict=True)
    assert len(set(names)) == len(set(memories)) == 2
    assert all("rate 1Gbit" in link for link in links)
    assert not set(names) & set(subprocess.check_output(["ip", "netns"], text=True).split())


@pytest.mark.stress
def test_the_link_suite_counts_bytes_and_holds_each_variant_to_the_rate(tmp_path):
    assert "--interface" in run("bench link").error()
    line = "bench link --interface wire --layers 1 --shapes 64x4x256 --dtypes fp32 --seconds 0"
    on_two_hosts("none", line, "--gbits 0.2 --busy 0.5 --variants torch limit", cwd=tmp_path)
    exchange, step, busy = json.loads((tmp_path / "bench/bench.json").read_text())["rows"]
    assert exchange["bytes_sent"] == pytest.approx(1 << 20, rel=0.05)
    shard = 32 * 4 * 256 * 4  # ten travel for a layer, three for the head, two for the embedding
    assert 15 * shard < step["bytes_sent"] < 20 * shard
    assert step["backend"] in ("pipeline", "plain")
    assert exchange["bits_a_second"] == step["bits_a_second"] == 2e8 != busy["bits_a_second"]
    assert step["over"]["ours"].keys() == {"gemm", "limit", "torch", "link"}
    for row in (exchange, step):  # no load makes a link faster. Its first 128 KB are free
        assert all(row["over"][name]["link"] > 0.8 for name in ("ours", "torch", "limit"))


def test_training_on_ranks_that_share_no_memory(tmp_path):
    apart = "import os, tempfile; os.environ['TP_LAYERS_SHM_DIR'] = tempfile.mkdtemp(dir=%r)"
    command = "train gpt-tiny", SMALL, "--tp 2 --steps 3 --out"
    run(*command, tmp_path / "two", ranks=2, prepare=apart % str(tmp_path)).ok()
    run(*command, tmp_path / "one", ranks=2).ok()
    assert metrics(tmp_path / "two", "backend") in (["pipeline"] * 3, ["plain"] * 3)
    assert metrics(tmp_path / "two", "loss") == pytest.approx(
        metrics(tmp_path / "one", "loss"), abs=1e-5
    )
