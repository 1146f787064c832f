"""The commands, the recipe file and the records that the guide shows."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tp_layers.recipes.data import layouts
from tp_layers.recipes.data.conversations import conversation_of

from commands import SMALL, metrics, run

GUIDE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def test_a_model_is_trained_resumed_and_exported(tmp_path):
    first, *commands = blocks("sh")[0].splitlines()
    subprocess.run(first.replace("python", sys.executable, 1), shell=True, check=True, cwd=tmp_path)
    for command in commands:
        ranks = 2 if "--tp 2" in command else 1
        prepare = f"import os; os.chdir({str(tmp_path)!r})"
        run(shlex.split(command)[1:], ranks=ranks, prepare=prepare).ok()
    assert [row["step"] for row in metrics(tmp_path / "runs/small")] == list(range(1, 16))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "small").config.model_type == "gpt2"


def test_the_recipe_file_trains(tmp_path):
    (tmp_path / "mine.toml").write_text(*blocks("toml"))
    (tmp_path / "corpus.jsonl").write_text(f"{json.dumps({'text': GUIDE})}\n" * 3)
    smaller = SMALL, "--micro-batch 2 --steps 2 --tokenizer bytes"
    run("train", tmp_path / "mine.toml", *smaller, "--out", tmp_path / "run", ranks=2).ok()
    assert len(metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("record", list(map(json.loads, blocks("json")[0].splitlines())))
def test_the_records_are_one_conversation(record):
    conversation = conversation_of(record, layouts.first_field(record), "")
    assert conversation.learnt == (1,)
    assert conversation.messages == [
        {"role": "user", "content": "What is 2 + 2?"},
        {"role": "assistant", "content": "Four."},
    ]
