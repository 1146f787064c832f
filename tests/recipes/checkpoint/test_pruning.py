import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tp_layers.recipes.checkpoint import pruning, shards
from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import RunFolder

SAVED = Path(__file__).parents[1] / "stored/format-1/checkpoints/step-00000002"


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    for step in (1, 2, 3):
        shutil.copytree(SAVED, run.checkpoint(step))
    return run


def left_after_pruning(run):
    pruning.prune(run, keep=1)
    return [int(path.name[5:]) for path in run.checkpoints()]


def test_a_checkpoint_stays_while_it_is_being_read(run):
    reader = Checkpoint(run.checkpoint(1))
    assert left_after_pruning(run) == [1, 3]
    reader = pickle.loads(pickle.dumps(reader))  # as a rank gets it
    assert left_after_pruning(run) == [1, 3]
    assert reader.stored("weight/embedding.weight").shape == (256, 8)
    del reader
    assert left_after_pruning(run) == [3]


@pytest.mark.parametrize("moment", ["before the index is open", "before it is locked"])
def test_a_reader_that_loses_the_race_takes_the_newer_checkpoint(run, moment):
    def save_and_prune():
        if not run.checkpoint(4).exists():
            shutil.copytree(SAVED, run.checkpoint(4))
            pruning.prune(run, keep=1)

    owner, name = (shards, "hold") if "open" in moment else (pruning.fcntl, "flock")
    stock = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args: save_and_prune() or stock(*args)):
        assert Checkpoint.latest(run).folder == run.checkpoint(4)


def test_links_and_what_they_point_to_are_left_alone(run, tmp_path):
    archived = run.checkpoint(1).rename(tmp_path / "archived")
    run.checkpoint(1).symlink_to(archived)
    run.checkpoint(0).symlink_to(tmp_path / "gone")
    (run.all_checkpoints / "best").symlink_to(run.checkpoint(2).name)
    assert left_after_pruning(run) == [0, 1, 2, 3]
    (run.all_checkpoints / "best").unlink()
    assert left_after_pruning(run) == [0, 1, 3]
    run.checkpoint(1).rename(f"{run.checkpoint(1)}.removed")
    pruning.remove_leftovers(run)
    assert not run.leftovers() and Checkpoint(archived).index["step"] == 2


def test_a_broken_link_is_not_skipped_for_an_older_checkpoint(run):
    run.checkpoint(4).symlink_to("/gone")
    with pytest.raises(UserError, match="step-00000004 links to /gone, which is gone"):
        Checkpoint.latest(run)


def test_a_checkpoint_that_cannot_be_removed_does_not_end_the_run(run, capsys):
    Path(f"{run.checkpoint(1)}.removed").touch()
    assert left_after_pruning(run) == [1, 3] and "cannot remove" in capsys.readouterr().err


def test_steps_sort_as_numbers(run):
    for step in (99_999_999, 100_000_000):
        shutil.copytree(SAVED, run.checkpoint(step))
    assert left_after_pruning(run) == [100_000_000]
