import dataclasses
import os
import sys
from unittest import mock

import pytest

from tp_layers.recipes import cli, recipe
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.train import command


@pytest.mark.parametrize("name", recipe.presets())
def test_every_preset_is_sound_and_survives_saving(name, tmp_path):
    preset = recipe.load_recipe(name)
    recipe.check_values(preset)
    sized = dataclasses.replace(
        preset, model=dataclasses.replace(preset.model, positions=preset.context)
    )
    assert recipe.data_parallel_size(sized, preset.tp * 2) == 2
    (tmp_path / "saved.toml").write_bytes(
        recipe.to_toml(preset).replace("\n", "\r\n").encode("utf-16")
    )
    assert recipe.load_recipe(str(tmp_path / "saved.toml")) == preset


@pytest.mark.parametrize(
    "text, message",
    [
        ("lr = 1\nstesp = 3", "line 2: unknown key 'stesp'; did you mean 'steps'"),
        ("[model]\nwidht = 3", "line 2: unknown key 'model.widht'; did you mean 'width'"),
        ("heads = 3", "did you mean 'model.heads'"),
        ('steps = "3"', "line 1: steps must be of type int"),
        ("steps = true", "steps must be of type int"),
        ('dtype = "fp8"', "dtype must be one of fp32, bf16, fp16"),
        ("\nsteps = ", "line 2"),
        ("format = 2", "has format 2"),
        ("format = true", "format must be a whole number, got True"),
        ("steps =\xa03", r"line 1, column 8\): 'steps =\\xa03'"),
        ("model = 3", "model must be a table"),
        ("[[model]]\nwidth = 3", "model must be a table"),
        ("[steps]\nto = 3", "steps must be of type int"),
        ("data = 2024-01-01", "data must be of type str"),
        ('data = "a\\u0000"', "data holds a null character"),
        pytest.param("lr = 1" + "0" * 400, "lr is too large", id="no float"),
        pytest.param("lr = 1" + "0" * 5000, "number that is too long", id="no int"),
        pytest.param("steps = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="arrays"),
        pytest.param("steps" + ".a" * 900 + " = 1", "nested too deeply", id="keys"),
    ],
)
def test_a_bad_recipe_gets_its_line_and_cause(tmp_path, text, message):
    (tmp_path / "my.toml").write_text(text + "\n")
    with pytest.raises(UserError, match=rf"my\.toml.*{message}"):
        recipe.load_recipe(str(tmp_path / "my.toml"))


def test_an_empty_recipe_is_pointed_out(tmp_path, capsys):
    (tmp_path / "my.toml").touch()
    assert recipe.load_recipe(str(tmp_path / "my.toml")) == recipe.Recipe()
    assert "my.toml is empty" in capsys.readouterr().err


def test_a_pipe_keeps_the_name_that_the_shell_gave_it(tmp_path):
    ends = os.pipe()
    given = recipe.Recipe(data=f"/dev/fd/{ends[0]}")
    assert recipe.with_absolute_paths(given, tmp_path) == given
    for end in ends:
        os.close(end)


def test_paths_in_a_recipe_start_at_its_folder(tmp_path):
    (tmp_path / "my.toml").write_text('data = "text.txt"')
    (tmp_path / "text.txt").touch()
    assert recipe.load_recipe(str(tmp_path / "my.toml")).data == str(tmp_path / "text.txt")


@pytest.mark.parametrize(
    "line, message",
    [
        ("gpt-tiny --tp 3", "model.ffn_width (512) must divide by tp (3)"),
        ("llama-tiny --model.kv-heads 3", "model.heads (4) must divide by model.kv_heads (3)"),
        ("gpt-tiny --pp 3", "model.layers (4) must divide by pp (3)"),
        ("lstm-tiny --pp 2", "an LSTM has no pipeline stages"),
        ("gpt-tiny --dp 5", "batch (12) must divide by dp"),
        ("gpt-tiny --tp 2 --context 7", "context (7) must divide by tp"),
        ("gpt-tiny --steps 0", "steps must be at least 1"),
        (f"gpt-tiny --seed {2**64}", "seed is too large"),
        ("gpt-tiny --model.width 1000000", "GiB of memory on this host"),
        ("gpt-tiny --model.layers 1000000", "GiB of memory on this host"),
        ("gpt-tiny --model.layers 100000000 --model.width 4 --batch 1", "GiB of memory"),
        ("gpt-tiny --model.positions 10000000000", "GiB of memory"),
        ("llama-tiny --context 1000000000", "GiB of memory"),
        ("lstm-tiny --model.width 1000000", "GiB of memory"),
        ("lstm-tiny --tp 1000000 --no-sequence-parallel", "GiB of memory"),
        ("gpt-tiny --data caf\udce9.txt", "data is not valid UTF-8"),
        ("gpt-tiny --lr nan", "lr must be at least 0"),
        ("gpt-tiny --coc-backend smh", "unknown backend 'smh'"),
        ("gpt-tiny --coc-compress int8 --no-use-coc", "--coc-compress needs the fused layers"),
        ("gpt-tiny --data nowhere.txt", "nowhere.txt: no such file"),
        ("gpt-tiny --init-from x --model.width 8", "only --model.dropout may be set"),
        ("gpt-tny", "did you mean 'gpt-tiny'"),
    ],
)
def test_the_impossible_is_refused_before_any_rank_starts(
    line, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tp-layers", "train", *line.split()])
    with mock.patch.object(command, "launch") as launch, pytest.raises(SystemExit, match="1"):
        cli.main()
    assert message in capsys.readouterr().err and not launch.called and not list(tmp_path.iterdir())


def test_torchruns_ranks_must_fit_the_layout():
    with pytest.raises(UserError, match="has 6 ranks, but tp × pp × dp is 2 × 2 × 1"):
        recipe.data_parallel_size(recipe.Recipe(tp=2, pp=2), 6)
