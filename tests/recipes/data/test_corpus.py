"""Prepared data: who may write it, and what is noticed of changes to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from tp_layers.recipes.data import corpus
from tp_layers.recipes.data.batches import IGNORED, Text
from tp_layers.recipes.data.prefixes import files_of_prefix
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe

from commands import SMALL, metrics, run

BYTES = load_tokenizer("bytes")
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "a.txt").write_text("Ten bytes." * 2000)
    return str(tmp_path / "a.txt")


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "out/ready")


def megatrons(prefix, ids, dtype=np.int32):
    Path(prefix).parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    builder.add_document(ids, [len(ids)])
    builder.finalize(f"{prefix}.idx")


def test_training_on_prepared_data_equals_training_on_the_text(tmp_path, text, write_tokenizer):
    (folder := write_tokenizer()).joinpath("tokenizer_config.json").unlink()
    tokenizer = "--tokenizer", (folder / "tokenizer.json").rename(folder / "my own.json")
    run("prepare", text, *tokenizer, "--out", tmp_path / "ready").ok()
    for name in ("a.txt", "ready.bin"):
        data = "--data", tmp_path / name, "--out", tmp_path / name[0]
        run("train gpt-tiny", SMALL, "--steps 2", *tokenizer, *data).ok()
    assert metrics(tmp_path / "a", "loss") == metrics(tmp_path / "r", "loss")
    with pytest.raises(UserError, match="another tokenizer"):
        corpus.open_corpus(str(tmp_path / "ready"), BYTES)


def test_a_short_corpus_is_refused_and_blocks_no_retry(tmp_path):
    (text := tmp_path / "a.txt").write_text("short")
    command = "train gpt-tiny", SMALL, "--steps 1 --tp 2 --data", text, "--out", tmp_path / "run"
    assert "too short" in run(*command, ranks=2).error()
    text.write_text("long enough " * 7)
    run(*command, ranks=2).ok()


def test_an_epoch_and_an_evaluation_see_each_token_once():
    text, all_labels = Text(np.arange(1001)), list(range(1, 1001))
    batches = text.training_batches(Recipe(batch=5, context=10))
    assert sorted(np.ravel([batches(step).labels for step in range(1, 21)])) == all_labels
    assert batches(20).continues and not batches(21).continues
    assert (batches(1).tokens != batches(21).tokens).any()
    labels = np.ravel([batch.labels for batch in text.evaluation_batches(3, 7)])
    assert sorted(labels[labels != IGNORED]) == all_labels


def test_one_changed_token_is_noticed(text, prefix):
    corpus.prepare(text, prefix, BYTES, "text")
    before = corpus.digest(prefix)
    assert corpus.matches(prefix, before)
    np.memmap(f"{prefix}.bin", np.uint16, "r+")[12_345] += 1
    with pytest.raises(UserError, match="has changed since it was prepared"):
        corpus.digest(prefix)
    Path(f"{prefix}.tp-layers.json").unlink()  # as if Megatron's tools had made the pair
    assert not corpus.matches(prefix, before)
    Path(f"{prefix}.bin").write_bytes(b"xx")
    with pytest.raises(UserError, match=r"ready\.bin has 2 bytes"):
        corpus.open_corpus(prefix, BYTES)


@pytest.mark.parametrize("id", [-1, IGNORED])
def test_negative_ids_are_refused(prefix, id):
    megatrons(prefix, [1, 2, id, 3])
    with pytest.raises(UserError, match=f"holds token {id}"):
        corpus.digest(prefix)
    with pytest.raises(UserError, match=f"holds token {id}"):
        list(corpus.open_corpus(prefix, BYTES).evaluation_batches(1, 4))


def test_a_pair_of_floats_is_refused(prefix):
    megatrons(prefix, [1.5, 2], np.float32)
    with pytest.raises(UserError, match="float32 values, not token ids"):
        corpus.open_corpus(prefix, BYTES)


@pytest.mark.parametrize(
    "description, message",
    [
        ("[" * 100_000, "nested too deeply"),
        ("[]", "must hold a JSON object"),
        ('{"format": 3}', "has format 3"),
        ('{"format": [1]}', "format must be a whole number"),
        ('{"format": 1, "tokens": 2}', "missing required field `tokenizer`"),
        ('{"format": 1, "tokens": 2, "tokenizer": {}}', "Expected `str`.*tokenizer"),
        ('{"format": 1, "tokens": 3, "tokenizer": ""}', "it has 2 tokens, and had 3"),
    ],
    ids=range(7),
)
def test_a_bad_description_is_named(prefix, description, message):
    megatrons(prefix, [1, 2])
    Path(f"{prefix}.tp-layers.json").write_text(description)
    with pytest.raises(UserError, match=message):
        corpus.open_corpus(prefix, BYTES)


def test_a_second_prepare_leaves_the_first_alone(text, prefix, monkeypatch):
    def write_beside_another(*arguments):
        count = write(*arguments)
        assert "another job is preparing" in run("prepare", [__file__], "--out", [prefix]).error()
        return count

    write = corpus.write_tokens
    monkeypatch.setattr(corpus, "write_tokens", write_beside_another)
    corpus.prepare(text, prefix, BYTES, "text")
    assert "ready.idx exists" in run("prepare", [__file__], "--out", [prefix]).error()
    assert bytes(corpus.open_corpus(prefix, BYTES).tokens.tolist()) == Path(text).read_bytes()


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".mask", ".tp-layers.json"])
@pytest.mark.parametrize("is_link", [False, True])
def test_files_of_others_are_not_overwritten(text, prefix, suffix, is_link):
    (theirs := Path(prefix + suffix)).parent.mkdir()
    theirs.symlink_to("unmounted") if is_link else theirs.write_text("theirs")
    with pytest.raises(UserError, match=f"ready{suffix} exists"):
        corpus.prepare(text, prefix, BYTES, "text")
    assert theirs.is_symlink() if is_link else theirs.read_text() == "theirs"


def test_a_stale_description_does_not_make_a_pair_ours(text, prefix):
    corpus.prepare(text, prefix, BYTES, "text")
    megatrons(prefix, [1, 2])
    with pytest.raises(UserError, match=r"ready\.idx exists"):
        corpus.prepare(text, prefix, BYTES, "text")


def test_a_failure_or_a_kill_leaves_nothing_in_the_way(text, prefix, tmp_path):
    (bad := tmp_path / "bad.txt").write_bytes(b"a" * 2_000_000 + b"\xff")
    with pytest.raises(UserError, match="not valid UTF-8"):
        corpus.prepare(str(bad), prefix, BYTES, "text")
    assert {path.name for path in Path(prefix).parent.iterdir()} <= {".ready.tp-layers-lock"}
    corpus.prepare(text, prefix, BYTES, "text")
    Path(f"{prefix}.idx").unlink()  # the last to be written
    assert corpus.prepare(text, prefix, BYTES, "text", replace=False) == 20_000


def test_prepared_data_of_format_1_still_matches_its_tokenizer(tmp_path):
    """Its tokenizer_config.json adds a token, which format 1 did not see."""
    folder = shutil.copytree(STORED / "tokens-1", tmp_path / "stored")
    load_tokenizer(str(folder)).save(tmp_path / "saved")
    for name in ("stored", "saved"):
        tokenizer = load_tokenizer(str(tmp_path / name))
        assert tokenizer.vocab_size == 5
        assert corpus.open_corpus(f"{folder}/tokens", tokenizer).tokens.tolist() == [3, 3, 0]
    (folder / "checkpoint.json").touch()  # a model was trained without that token
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.vocab_size == 4
    corpus.open_corpus(f"{folder}/tokens", tokenizer)


def test_a_checkpoint_of_format_1_still_knows_its_corpus():
    index = json.loads((STORED / "format-1/checkpoints/step-00000002/checkpoint.json").read_text())
    assert corpus.matches(str(STORED / "format-1/tokens"), index["corpus"])
    assert not corpus.matches(str(STORED / "tokens-1/tokens"), index["corpus"])


def test_prepared_conversations_of_format_2(tmp_path):
    prefix = f"{shutil.copytree(STORED / 'tokens-2', tmp_path / 'stored')}/tokens"
    tokenizer = load_tokenizer(str(tmp_path / "stored"))
    (batch,) = corpus.open_corpus(prefix, tokenizer).evaluation_batches(2, 4)
    assert batch.tokens.tolist() == [[1, 0, 2, 0], [2, 0, 3, 1]]
    assert batch.labels.tolist() == [[IGNORED, 2, 0, IGNORED], [IGNORED, 3, 1, 0]]
    description, mask = files_of_prefix(prefix)[:2]
    assert corpus.matches(prefix, json.loads(description.read_text())["digest"])
    np.memmap(mask, "<i8", "r+")[0] -= 1
    with pytest.raises(UserError, match="has changed"):
        corpus.digest(prefix)
    for file, message in ((description, "json is missing"), (mask, "mask is missing")):
        file.rename(tmp_path / "away")
        with pytest.raises(UserError, match=message):
            corpus.open_corpus(prefix, tokenizer)
        (tmp_path / "away").rename(file)
