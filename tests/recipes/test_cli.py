import contextlib
import os
import re
from unittest import mock

import pytest

from tp_layers.recipes import cli, run_script
from tp_layers.recipes.train import command


def main(*arguments):
    with mock.patch.dict(os.environ, COLUMNS="100"), contextlib.suppress(SystemExit):
        cli._dispatch(*arguments)


@pytest.mark.parametrize("name", ["train", "run", *cli._COMMANDS])
def test_every_flag_has_help(name, capsys):
    main(name, "--help")
    page = capsys.readouterr().out.replace("│", " ")
    # An argument starts a line, and its help follows there or on indented lines.
    argument, gap = r"(?:--\w|-h|STR|[\[{]).*?", r"  +|$| (?=[A-Z(][a-z])"
    arguments = re.findall(rf"^  ({argument})(?:{gap})(.*(?:\n {{4,}}.*)*)", page, re.MULTILINE)
    assert len(arguments) > 3
    bare = [flag for flag, text in arguments if re.match(r"\s*($|\((default|required))", text)]
    assert bare == []


@pytest.mark.parametrize(
    "line",
    [
        "generate ~/a --tokenizer ~/b",
        "eval ~/a --data=~/b",
        "export ~/a --out=~/b",
        "prepare ~/a --out ~/b --tokenizer ~/c",
        "bench --out ~/a",
    ],
)
def test_every_path_may_start_at_home(line, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    _, module, function = cli._COMMANDS[line.split()[0]]
    with mock.patch(f"tp_layers.recipes.{module}.{function}") as called:
        main(*line.split())
    given = repr(called.call_args.args[0])
    assert "~" not in given and given.count("/home/me/") == line.count("~")


def test_so_may_those_of_train_and_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my.toml").write_text('data = "~/a"\ntokenizer = "~nobody-at-all/b"')
    with mock.patch.object(command, "train") as train:
        main("train", "~/my.toml", "--out=~/c", "--init-from", "~/d")
    recipe, run, _ = train.call_args.args
    assert (recipe.data, recipe.init_from) == (f"{tmp_path}/a", f"{tmp_path}/d")
    assert (recipe.tokenizer, run.path) == ("~nobody-at-all/b", tmp_path / "c")
    with mock.patch.object(run_script, "run_script") as ran:
        main("run", "~/e.py")
    assert ran.call_args.args[0] == tmp_path / "e.py"
