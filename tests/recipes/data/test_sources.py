"""Folders, links and pipes."""

import os
import threading
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from tp_layers.recipes.commands import Prepare
from tp_layers.recipes.data.prepare import prepare
from tp_layers.recipes.data.sources import list_files
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import RunFolder

from commands import run


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_folder_becomes_megatron_documents(tmp_path):
    data = tmp_path / "data"
    write(data, {"a.txt": "a\n", "sub/b.jsonl": '{"body": "bb"}\n{"body": ""}\n{"body": "c"}\n'})
    write(data, dict.fromkeys(["README.md", "sub/LICENSE", ".DS_Store", "run/log"], "not data"))
    write(tmp_path, {"elsewhere/d.csv": "body\nd\n", "data/weights": "\x09\0\0\x05\x07"})
    RunFolder(data / "run").save_recipe("")
    for name, target in {"then": "../elsewhere", "twice": "sub", "up": "..", "x": "gone"}.items():
        (data / name).symlink_to(target)
    result = run("prepare", data, "--field body --out", tmp_path / "out")
    assert result.ok().startswith("wrote 9 tokens")
    dataset = IndexedDataset(str(tmp_path / "out"))
    assert [bytes(dataset[i].tolist()) for i in range(4)] == [b"a\n", b"bb\n", b"c\n", b"d\n"]
    assert dataset.document_indices.tolist() == [0, 1, 2, 3, 4]
    assert result.err.splitlines() == [
        "read a.txt as text",
        "read sub/b.jsonl as JSON: 2 records, and 1 with nothing to learn from",
        "read then/d.csv as CSV: 1 record",
        "skipped .DS_Store: hidden",
        "skipped README.md: about the data",
        "skipped run: a run's folder",
        "skipped sub/LICENSE: about the data",
        f"skipped twice: the same folder as {data / 'sub'}",
        "skipped up: a link to a folder above it",
        "skipped weights: a binary file",
        "skipped x: a broken link",
    ]


def test_among_plain_texts_a_readme_is_one_and_many_share_a_line(tmp_path, text_of, capsys):
    write(tmp_path, {"README": "r", **{f"t{number:02}": "t" for number in range(20)}})
    assert text_of(tmp_path) == "r" + "t" * 20
    assert capsys.readouterr().err == "read README and 20 more as text\n"


def test_records_keep_a_name_like_a_readmes(tmp_path, text_of):
    write(tmp_path, {"authors.csv": "text\na\n", "b.jsonl": '{"text": "b"}', "state.json": "{}"})
    assert text_of(tmp_path) == "a\nb\n"


@pytest.mark.parametrize(
    "files, message",
    [
        ({}, "has no files to read"),
        ({"README": "r", "a.zip": "PK\3\4\0\0\0\0\0\0"}, "no files to read.*a.zip: an archive"),
        ({"a.txt": "a", "b.jsonl": "PK\3\4\0\0\0\0\0\0"}, "b.jsonl is an archive"),
        (dict.fromkeys(["a.bin", "a.idx", "README"], "a"), "pass one prefix, such as .*/a$"),
    ],
)
def test_folders_without_usable_data(tmp_path, files, message):
    write(tmp_path, files)
    with pytest.raises(UserError, match=message):
        list_files(tmp_path)


def test_a_folder_may_hold_its_own_tokens(tmp_path, text_of):
    write(tmp_path, {"a.txt": "abc"})
    prepare(Prepare(str(tmp_path), str(tmp_path / "tokens")))
    assert text_of(tmp_path) == "abc"


def test_a_broken_link_and_the_home_folder(tmp_path, text_of, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("a.txt")
    with pytest.raises(UserError, match=r"link is a broken link to a\.txt"):
        text_of("~/link")
    write(tmp_path, {"a.txt": "abc"})
    assert text_of("~/link") == "abc"


def test_only_prepare_reads_a_pipe(tmp_path, text_of):
    os.mkfifo(pipe := tmp_path / "pipe")
    for command in (("train gpt-tiny --out", tmp_path / "run"), ("eval", tmp_path)):
        assert "is a pipe" in run(*command, "--data", pipe).error()
    threading.Thread(target=Path.write_text, args=(pipe, "id,text\n1,a\n"), daemon=True).start()
    assert text_of(pipe) == "a\n"
