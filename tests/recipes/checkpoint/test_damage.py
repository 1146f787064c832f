"""A checkpoint gives back what was saved, or names what is wrong with it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tp_layers.recipes.checkpoint.shards import Checkpoint
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import INDEX, RunFolder

from commands import run

STORED = Path(__file__).parents[1] / "stored"
SHARD = "rank-00001.safetensors"


def copy_of(format, tmp_path):
    return RunFolder(Path(shutil.copytree(STORED / f"format-{format}", tmp_path / "run")))


def read_all(folder):
    checkpoint = Checkpoint(folder)
    return checkpoint.index, {name: checkpoint.read(name) for name in checkpoint.names("")}


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    "damage, message",
    [
        (Path.unlink, f"{SHARD} is missing"),
        (lambda shard: os.truncate(shard, 99), f"{SHARD} is truncated"),
        (lambda shard: shard.write_bytes(b"\x80" * shard.stat().st_size), f"{SHARD} is damaged"),
        (lambda shard: shard.with_name(INDEX).unlink(), f"{INDEX} is missing"),
        (lambda shard: shard.with_name(INDEX).write_text('{"format": 3}'), "has format 3"),
        (lambda shard: shard.with_name(INDEX).write_text("[" * 10**5), "nested too deeply"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, format, damage, message):
    folder = copy_of(format, tmp_path).checkpoint(2)
    damage(folder / SHARD)
    with pytest.raises(UserError, match=message):
        read_all(folder)


@pytest.mark.parametrize("name", [SHARD, INDEX, "tokenizer.json"])
def test_no_flipped_bit_goes_unnoticed(tmp_path, name, stress):
    file = copy_of(2, tmp_path).checkpoint(2) / name
    sound = file.read_bytes()
    for number, place in enumerate(range(0, len(sound), 1 if stress else len(sound) // 40)):
        data = bytearray(sound)
        data[place] ^= 1 << number % 8
        file.write_bytes(data)
        with pytest.raises(UserError, match=name):
            read_all(file.parent)


def test_a_changed_dtype_is_noticed_though_the_bytes_are_the_same(tmp_path):
    file = copy_of(2, tmp_path).checkpoint(2) / SHARD
    file.write_bytes(file.read_bytes().replace(b'"F32"', b'"I32"', 1))
    with pytest.raises(UserError, match=f"{SHARD} is damaged"):
        read_all(file.parent)


def test_an_index_may_be_laid_out_anew(tmp_path):
    file = copy_of(2, tmp_path).checkpoint(2) / INDEX
    wanted = read_all(file.parent)[1]
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4, sort_keys=True))
    torch.testing.assert_close(read_all(file.parent)[1], wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    "path, value, message",
    [
        ("step", "2", "Expected `int`, got `str` - at `..step`"),
        ("updates", -1, "-1 updates in 2 steps"),
        ("files", [], "Expected `object`, got `array` - at `..files`"),
        ("model heads", "4", "model.heads must be of type int"),
        ("model heads", 0, "model.heads must be at least 1"),
        ("loss_scaler", {"scale": "x"}, "Expected `float`.*loss_scaler.scale"),
        ("tensors weight/embedding.weight", None, "got `null` - at `..tensors"),
        ("tensors weight/embedding.weight dim", 7, "do not fit together"),
        ("tensors weight/embedding.weight blocks", 0, "do not fit together"),
        ("tensors weight/embedding.weight files", [], "do not fit together"),
        ("tensors weight/embedding.weight files", [3], r"Expected `str`.*files\[0\]"),
        ("tensors weight/embedding.weight files", ["gone"], "gone is missing"),
    ],
)
def test_a_wrong_index_of_format_1_gets_its_cause(tmp_path, path, value, message):
    file = copy_of(1, tmp_path).checkpoint(2) / INDEX
    index = table = json.loads(file.read_text())
    *outer, key = path.split()
    for name in outer:
        table = table[name]
    table[key] = value
    file.write_text(json.dumps(index))
    with pytest.raises(UserError, match=message):
        read_all(file.parent)


def test_a_shard_of_another_step_stops_every_rank_and_loses_nothing(tmp_path):
    folder = copy_of(2, tmp_path)
    resume = "train llama-tiny --resume --out", folder.path
    run(*resume, ranks=4).ok()
    shutil.copyfile(folder.checkpoint(2) / SHARD, folder.checkpoint(4) / SHARD)  # one rank reads it
    before = {path: path.read_bytes() for path in folder.path.rglob("*.*") if path.is_file()}
    error = run(*resume, "--steps 6", ranks=4).error()
    assert f"{SHARD} is damaged, or is another checkpoint's" in error
    assert f"move {folder.checkpoint(4)} away to resume from step-00000002" in error
    assert before == {path: path.read_bytes() for path in before}
