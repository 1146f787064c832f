import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from tp_layers.recipes.run_folder import RunFolder

from commands import COMMAND, SMALL, Job, metrics, run, words

STORED = Path(__file__).parents[1] / "stored"
EXACTLY = "step", "loss", "grad_norm", "lr"


def wait_for_step(out, step, alive):
    while (
        not (out / "metrics.jsonl").exists()
        or (out / "metrics.jsonl").read_text().count("\n") < step
    ):
        assert alive()
        time.sleep(0.002)


@pytest.mark.parametrize(
    "recipe, ranks",
    [
        ("gpt-tiny --tp 2 --pp 2 --micro-batch 2", 4),
        ("llama-tiny --tp 2 --dtype bf16", 2),
        ("gpt-tiny --dtype fp16", 1),
        ("lstm-tiny --tp 2 --micro-batch 1", 4),
        ("llama-tiny --pp 2 --dtype bf16 --distributed-optimizer", 4),
        ("lstm-tiny --dtype fp16 --distributed-optimizer", 2),
    ],
)
def test_resuming_is_bit_for_bit(tmp_path, recipe, ranks):
    command = "train", recipe, SMALL, "--model.dropout 0.2 --steps 7 --save-every 4 --out", tmp_path
    run(*command, ranks=ranks).ok()
    wanted, val_loss = metrics(tmp_path, *EXACTLY), metrics(tmp_path)[-1]["val_loss"]
    shutil.rmtree(RunFolder(tmp_path).checkpoint(7))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    run(*command, "--resume", ranks=ranks).ok()
    assert metrics(tmp_path, *EXACTLY) == wanted and metrics(tmp_path)[-1]["val_loss"] == val_loss
    assert [row.get("resumed_from") for row in metrics(tmp_path)] == [None] * 4 + [4, None, None]


@pytest.mark.parametrize(
    "preset, before, after",
    [
        ("gpt-tiny", ("--tp 2 --pp 2", 4), ("--tp 4 --pp 1", 4)),
        ("llama-tiny", ("--tp 2 --distributed-optimizer", 4), ("--tp 1 --pp 2", 2)),
        ("lstm-tiny", ("--tp 3 --no-sequence-parallel", 3), ("--tp 2 --distributed-optimizer", 4)),
    ],
)
def test_resuming_at_another_layout(tmp_path, preset, before, after):
    run(
        "train",
        preset,
        SMALL,
        before[0],
        "--steps 8 --save-every 4 --lr 0.01 --out",
        tmp_path,
        ranks=before[1],
    ).ok()
    wanted = metrics(tmp_path, *EXACTLY)
    shutil.rmtree(RunFolder(tmp_path).checkpoint(8))
    run("train", preset, after[0], "--resume --out", tmp_path, ranks=after[1]).ok()
    assert metrics(tmp_path, *EXACTLY) == pytest.approx(wanted, abs=1e-4)


@pytest.mark.timeout(3600)
def test_random_kills(tmp_path, stress):
    """A step is shorter than a save, so most kills land in one."""
    command = (
        "train lstm-tiny",
        SMALL,
        "--model.dropout 0.2 --tp 2 --steps 40 --save-every 1 --resume --out",
    )
    run(*command, tmp_path / "whole", ranks=2).ok()
    rng, torn = random.Random(0), 0
    for attempt in range(100 if stress else 3):
        job = Job(*command, out := tmp_path / str(attempt), ranks=2)
        wait_for_step(out, rng.randint(0, 30) or 1, job.processes[0].is_alive)
        time.sleep(rng.random() / 30)
        assert job.kill().status == -signal.SIGKILL
        torn += any(out.glob("checkpoints/*.*"))
        run(*command, out, ranks=2).ok()
        assert metrics(out, *EXACTLY) == metrics(tmp_path / "whole", *EXACTLY)
        assert [path.name for path in sorted(out.glob("checkpoints/*"))] == [
            "step-00000039",
            "step-00000040",
        ]
    print(f"{torn} kills tore a save")


@pytest.mark.parametrize("fault", ["ctrl-c", "sigterm", "kill a rank", "kill the launcher"])
def test_the_launcher_leaves_no_process(tmp_path, fault):
    line = words(COMMAND, "train gpt-tiny", SMALL, "--tp 2 --steps 100000 --out", tmp_path)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    launcher = psutil.Popen(line, **pipes, text=True, start_new_session=True)
    try:
        wait_for_step(tmp_path, 3, lambda: launcher.poll() is None)
        children = launcher.children(recursive=True)
        ranks = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
        launcher.stdout.close()  # as when Ctrl-C has ended a `tee`
        {
            "ctrl-c": lambda: os.killpg(launcher.pid, signal.SIGINT),
            "sigterm": lambda: (launcher.terminate(), os.killpg(launcher.pid, signal.SIGTERM)),
            "kill a rank": ranks[1].kill,
            "kill the launcher": launcher.kill,
        }[fault]()
        launcher.wait(60)
        errors = launcher.stderr.read()
    finally:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)
    left = psutil.wait_procs(children, timeout=3)[1]
    assert (
        all(child.status() == psutil.STATUS_ZOMBIE for child in left) and "Traceback" not in errors
    )
    if fault == "kill a rank":
        assert (
            launcher.returncode == 1
            and errors.count("error:") == errors.count("rank 1 was killed by SIGKILL") == 1
        )
    elif fault != "kill the launcher":
        assert launcher.returncode == {"ctrl-c": 130, "sigterm": 143}[fault]
        assert RunFolder(tmp_path).checkpoints()[-1] == RunFolder(tmp_path).checkpoint(
            len(metrics(tmp_path))
        )


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED / "format-1", tmp_path / "run"))


def test_a_run_of_format_1_goes_on_as_it_did(stored):
    wanted = metrics(stored, *EXACTLY)
    run("train llama-tiny --tp 1 --resume --out", stored).ok()
    assert metrics(stored)[-2]["resumed_from"] == 2
    assert metrics(stored, *EXACTLY) == pytest.approx(wanted, abs=1e-4)


def test_a_run_is_never_overwritten_and_holds_no_pickle(stored):
    before = metrics(stored)
    assert "already holds a run" in run("train llama-tiny --out", stored).error()
    assert "batch cannot change" in run("train llama-tiny --resume --batch 8 --out", stored).error()
    assert metrics(stored) == before
    no_pickles = "import pickle, torch; pickle.load = torch.load = None"
    run("generate", stored, "--tokens 2", prepare=no_pickles).ok()


def test_a_copy_of_a_checkpoint_survives_and_works_anywhere(stored, tmp_path):
    best = shutil.copytree(
        RunFolder(stored).checkpoint(2), stored / "checkpoints/step-00000002.best"
    )
    wanted = run("generate", stored, "--tokens 9").ok()
    run("train llama-tiny --tp 1 --resume --keep 1 --out", stored).ok()
    moved = best.rename(tmp_path / "best")
    assert run("generate", moved, "--tokens 9").ok() == wanted
    run("export", moved).ok()


def test_other_tokens_are_refused_on_resume(stored):
    before = (stored / "recipe.toml").read_text()
    (stored / "tokens.bin").write_bytes((stored / "tokens.bin").read_bytes().replace(b"r", b"s"))
    assert "data cannot change" in run("train llama-tiny --tp 1 --resume --out", stored).error()
    assert (stored / "recipe.toml").read_text() == before


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmpfs):
    disk = tmpfs("size=6m")
    command = "train gpt-tiny", SMALL, "--tp 2 --out", disk / "run"
    run(*command, "--steps 2", ranks=2).ok()
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (300 << 10)))
    assert "No space left" in run(*command, "--steps 4 --resume", ranks=2).error()
    assert [path.name for path in disk.glob("run/checkpoints/*")] == ["step-00000002"]
    (disk / "filler").unlink()
    run(*command, "--steps 4 --resume", ranks=2).ok()
    assert metrics(disk / "run", "step") == [1, 2, 3, 4]
