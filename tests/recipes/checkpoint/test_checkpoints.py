import os
import random
import shutil
import signal
import time
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest

from tp_layers.recipes.run_folder import RunFolder

from commands import BRIEF, COMMAND, Job, metrics, run, words
from ranks import slow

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
        ("moe-tiny --ep 2 --dtype bf16 --distributed-optimizer", 2),
        ("lstm-tiny --dtype fp16 --distributed-optimizer", 2),
    ],
)
def test_resuming_is_bit_for_bit(tmp_path, recipe, ranks):
    command = "train", recipe, BRIEF, "--model.dropout 0.2 --steps 7 --save-every 4 --out", tmp_path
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
        slow("gpt-tiny", ("--tp 2 --pp 2", 4), ("--tp 4 --pp 1", 4)),
        (
            "llama-tiny --model.kv-heads 1 --model.qk-norm --model.qkv-bias",
            ("--tp 2 --distributed-optimizer", 4),
            ("--tp 1 --pp 2", 2),
        ),
        (
            "llama-tiny --model.heads 9 --model.kv-heads 3 --model.head-size 4",
            ("--tp 2 --distributed-optimizer", 4),
            ("--tp 1 --no-distributed-optimizer", 1),
        ),
        ("moe-tiny --balance-loss 0", ("--tp 2 --ep 2", 4), ("--tp 2 --ep 1", 2)),
        ("lstm-tiny", ("--tp 3 --no-sequence-parallel", 3), ("--tp 2 --distributed-optimizer", 4)),
    ],
)
def test_resuming_at_another_layout(tmp_path, preset, before, after):
    run(
        "train",
        preset,
        BRIEF,
        before[0],
        "--steps 8 --save-every 4 --lr 0.01 --out",
        tmp_path,
        ranks=before[1],
    ).ok()
    wanted = metrics(tmp_path, *EXACTLY)
    shutil.rmtree(RunFolder(tmp_path).checkpoint(8))
    run("train", preset, after[0], "--resume --out", tmp_path, ranks=after[1]).ok()
    assert metrics(tmp_path, *EXACTLY) == pytest.approx(wanted, abs=1e-4)


SAVING_ALWAYS = "train lstm-tiny", BRIEF, "--model.dropout 0.2 --tp 2 --save-every 1 --resume"
# A rank dies when it calls that function with a path that ends so, halfway through a shard's file.
KILL_INSIDE = """
import os, signal
from tp_layers.recipes.checkpoint import pruning, saving
stock = {function}
def call(*arguments, **options):
    for path in arguments:
        if isinstance(path, os.PathLike) and str(path).endswith({ending!r}):
            if path.suffix == ".safetensors":
                stock(*arguments, **options)
                os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)
    return stock(*arguments, **options)
{function} = call
"""


def check_same_run(out, whole):
    assert metrics(out, *EXACTLY) == metrics(whole, *EXACTLY)
    steps = len(metrics(whole))
    kept = [RunFolder(out).checkpoint(step) for step in (steps - 1, steps)]
    assert sorted(out.glob("checkpoints/*")) == kept


def test_kills_inside_a_save(tmp_path):
    """One run is killed at each stage of a save in turn, and goes on after each."""
    command = *SAVING_ALWAYS, "--steps 7 --out"
    run(*command, tmp_path / "whole", ranks=2).ok()
    out = tmp_path / "killed"
    for function, ending in (
        ("saving.save_file", "step-00000002.partial/rank-00001.safetensors"),
        ("saving.write_atomically", "step-00000003.partial/checkpoint.json"),
        ("saving.Path.rename", "step-00000004.partial"),
        ("pruning.shutil.rmtree", "step-00000003.removed"),
    ):
        prepare = KILL_INSIDE.format(function=function, ending=ending)
        job = Job(*command, out, ranks=2, prepare=prepare)
        wait([process.sentinel for process in job.processes])
        job.kill()  # the other rank, before it can tidy up
        assert [path.name for path in out.glob("checkpoints/*.*")] == [ending.partition("/")[0]]
    run(*command, out, ranks=2).ok()
    check_same_run(out, tmp_path / "whole")
    assert [row["resumed_from"] for row in metrics(out) if "resumed_from" in row] == [1, 2, 3, 5]


@pytest.mark.stress
@pytest.mark.timeout(3600)
def test_random_kills(tmp_path):
    command = *SAVING_ALWAYS, "--steps 40 --out"
    run(*command, tmp_path / "whole", ranks=2).ok()
    rng = random.Random(0)
    for attempt in range(100):
        job = Job(*command, out := tmp_path / str(attempt), ranks=2)
        wait_for_step(out, rng.randint(1, 30), job.processes[0].is_alive)
        time.sleep(rng.random() / 30)
        assert job.kill().status == -signal.SIGKILL
        run(*command, out, ranks=2).ok()
        check_same_run(out, tmp_path / "whole")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("fault", ["ctrl-c", "sigterm", "kill a rank", "kill the launcher"])
def test_the_launcher_leaves_no_process(tmp_path, fault):
    line = words("train gpt-tiny", BRIEF, "--tp 2 --steps 100000 --out", tmp_path)
    # Nobody reads the output, as when Ctrl-C has ended a `tee`.
    prepare = "import os, sys; reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1); "
    prepare += "sys.stdout = open(1, 'w', closefd=False)"
    if fault == "kill the launcher":  # only spawned ranks show what a dead parent leaves
        prepare += f"; os.execv({COMMAND[0]!r}, {COMMAND + line})"
    job = Job(line, ranks=None, prepare=prepare)
    (launcher,) = job.processes
    try:
        wait_for_step(tmp_path, 3, launcher.is_alive)
        children = psutil.Process(launcher.pid).children(recursive=True)
        {
            "ctrl-c": lambda: os.killpg(launcher.pid, signal.SIGINT),
            "sigterm": lambda: (launcher.terminate(), os.killpg(launcher.pid, signal.SIGTERM)),
            "kill a rank": max(children, key=lambda child: child.pid).kill,
            "kill the launcher": launcher.kill,
        }[fault]()
        launcher.join(60)
    finally:
        if launcher.is_alive():
            os.killpg(launcher.pid, signal.SIGKILL)
    deadline = time.monotonic() + 3
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    result = job.wait()
    assert "Traceback" not in result.err
    if fault == "kill a rank":
        assert "rank 1 was killed by SIGKILL" in result.error()
    elif fault != "kill the launcher":
        assert result.status == {"ctrl-c": 130, "sigterm": 143}[fault]
        folder = RunFolder(tmp_path)
        assert folder.checkpoints()[-1] == folder.checkpoint(len(metrics(tmp_path)))


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(STORED / "format-1", tmp_path / "run"))


@pytest.mark.parametrize("format", ["1", "2", "2-experts"])
def test_a_stored_run_goes_on_as_it_did(tmp_path, format):
    stored = Path(shutil.copytree(STORED / f"format-{format}", tmp_path / "run"))
    wanted = metrics(stored, *EXACTLY)
    run("train llama-tiny --tp 1 --ep 1 --resume --keep 1 --out", stored).ok()
    assert metrics(stored)[-2]["resumed_from"] == 2
    assert metrics(stored, *EXACTLY) == pytest.approx(wanted, abs=1e-4)
    (saved,) = RunFolder(stored).checkpoints()  # its own reading kept nothing from being pruned
    assert {file.stat().st_mode for file in saved.iterdir()} == {
        (stored / "metrics.jsonl").stat().st_mode
    }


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


def test_a_corpus_read_in_place_may_move_but_not_change_by_one_token(tmp_path):
    (tmp_path / "text.txt").write_text("All work and no play. " * 1000)
    run("prepare", tmp_path / "text.txt", "--out", tmp_path / "old/tokens").ok()
    (tmp_path / "old/tokens.tp-layers.json").unlink()  # as if Megatron's own tools had made it
    command = "train gpt-tiny", BRIEF, "--out", tmp_path / "run", "--data"
    run(*command, tmp_path / "old/tokens", "--steps 1").ok()
    tokens = (tmp_path / "old").rename(tmp_path / "new") / "tokens.bin"
    run(*command, tokens, "--steps 2 --resume").ok()
    with tokens.open("r+b") as file:
        file.seek(2)  # the second token, which no sample of every fifth would see
        file.write(b"!")
    assert "data cannot change" in run(*command, tokens, "--steps 3 --resume").error()


def test_resuming_without_a_checkpoint_says_so_and_keeps_the_record(stored):
    shutil.rmtree(stored / "checkpoints")
    (stored / "loss.png").write_text("the old plot")
    old = {name: (stored / name).read_text() for name in ("metrics.jsonl", "recipe.toml")}
    result = run("train llama-tiny --tp 1 --steps 1 --resume --out", stored)
    result.ok()
    assert f"warning: no checkpoint in {stored}: starting from step 0" in result.err
    kept = {path.name: path.read_text() for path in (stored / "attempt-1").iterdir()}
    assert kept == {**old, "loss.png": "the old plot"} and metrics(stored, "step") == [1]


def test_a_full_disk_leaves_the_previous_checkpoint_whole(tmpfs):
    disk = tmpfs("size=6m")
    command = "train gpt-tiny", BRIEF, "--tp 2 --out", disk / "run"
    run(*command, "--steps 2", ranks=2).ok()
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (300 << 10)))
    assert "No space left" in run(*command, "--steps 4 --resume", ranks=2).error()
    assert [path.name for path in disk.glob("run/checkpoints/*")] == ["step-00000002"]
    (disk / "filler").unlink()
    run(*command, "--steps 4 --resume", ranks=2).ok()
    assert metrics(disk / "run", "step") == [1, 2, 3, 4]
