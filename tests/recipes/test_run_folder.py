"""What `train` refuses to do to a folder, before any rank starts."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

from tp_layers.recipes import cli
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.checkpoint.unchanged import recipe_of
from tp_layers.recipes.data.prefixes import files_of_prefix
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.train import command
from tp_layers.recipes.train.watch import Watcher

from commands import metrics

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True)
def launch():
    with mock.patch.object(command, "launch") as launch:
        yield launch


def edited(tmp_path, format, old, new):
    run = RunFolder(Path(shutil.copytree(STORED / f"format-{format}", tmp_path / "run")))
    text = run.recipe.read_text()
    assert old in text
    run.recipe.write_text(text.replace(old, new))
    return run


def resume(run):
    cli._train(["llama-tiny", "--resume", "--out", str(run.path)])


@pytest.mark.parametrize(
    "name",
    [
        "recipe.toml",
        "recipe.toml.partial",
        "metrics.jsonl",
        "loss.png",
        "tokenizer/tokenizer.json",
        "tensorboard/events",
        "checkpoints/step-5/mine.pt",
        "checkpoints/step-5.partial/mine.pt",
        *map(str, files_of_prefix("tokens")),
    ],
)
def test_a_run_does_not_overwrite_the_users_own_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("steps = 1")
    with pytest.raises(UserError, match=f"would overwrite {tmp_path}/{name.split('/')[0]}"):
        command.train(Recipe(), RunFolder(tmp_path), resume=True)


def test_a_copy_of_a_runs_recipe_does_not_make_the_users_plot_a_runs(tmp_path):
    shutil.copy(STORED / "format-2/recipe.toml", tmp_path)
    (tmp_path / "loss.png").touch()
    with pytest.raises(UserError, match=r"would overwrite .*loss\.png"):
        command.train(Recipe(), RunFolder(tmp_path), resume=False)


def test_other_files_and_empty_folders_are_no_obstacle(tmp_path, launch):
    for name in ("checkpoints", "tensorboard"):
        (tmp_path / name).mkdir()
    (tmp_path / "tokens.txt").touch()
    command.train(Recipe(), RunFolder(tmp_path), resume=False)
    assert launch.called


def test_checkpoints_on_a_disk_that_is_gone_are_not_taken_for_none(tmp_path):
    run = edited(tmp_path, 2, "", "")
    shutil.rmtree(run.all_checkpoints)
    run.all_checkpoints.symlink_to("/gone")
    with pytest.raises(UserError, match="checkpoints links to /gone"):
        resume(run)


@pytest.mark.parametrize(
    "format, old, new, key",
    [
        (1, "\nheads = 4", "\nheads = 2", "model.heads"),
        (2, "\nheads = 4", "\nheads = 2", "model.heads"),
        (2, "rope_base = 10000.0", "rope_base = 5.0", "model.rope_base"),
        (2, "seed = 1337", "seed = 1", "seed"),
        (2, "\nbatch = 4", "\nbatch = 2", "batch"),
        (2, "context = 8", "context = 4", "context"),
        (2, "val_fraction = 0.1", "val_fraction = 0.5", "val_fraction"),
        (2, 'data = ""', 'data = "new.txt"', "data"),
    ],
)
def test_an_edit_of_the_recipe_does_not_get_past_the_checkpoint(tmp_path, format, old, new, key):
    run = edited(tmp_path, format, old, new)
    with pytest.raises(UserError, match=f"^{key} cannot change on --resume"):
        resume(run)
    with pytest.raises(UserError, match=f"has been edited: the run was trained with {key} = "):
        recipe_of(run, Checkpoint.latest(run))


def test_what_may_change_may_be_edited_even_by_a_tool_that_drops_comments(tmp_path, launch):
    run = edited(tmp_path, 2, 'coc_compress = "off"', 'coc_compress = "int8"')
    run.recipe.write_text(run.recipe.read_text().partition("\n")[2], "utf-8-sig")
    resume(run)
    assert launch.call_args.args[0].args[0].coc_compress == "int8"


def test_a_second_attempt_at_fine_tuning_outlives_the_checkpoint_of_the_first(tmp_path, launch):
    source = RunFolder((STORED / "format-2").resolve())
    recipe = Recipe(init_from=str(source.path), tokenizer=str(source.checkpoint(1)), context=8)
    command.train(recipe, RunFolder(tmp_path), resume=True)
    assert launch.call_args.args[0].args[0].tokenizer == str(source.checkpoint(2))


def test_junk_among_the_metrics_does_not_stop_a_resume(tmp_path):
    junk = b'[1]\n{"step": "2"}\n{}\n\xff\x00\n' + b"[" * 10**5
    (tmp_path / "metrics.jsonl").write_bytes(b'{"step": 1, "loss": 2.5}\n' + junk)
    Watcher(RunFolder(tmp_path), done=1, steps=2, tensorboard=False).close()
    assert metrics(tmp_path) == [{"step": 1, "loss": 2.5}] and (tmp_path / "loss.png").exists()
