import gzip
import json
import tracemalloc

import numpy as np
import pytest
import tokenizers
from megatron.core.datasets.indexed_dataset import IndexedDataset

from tp_layers.recipes.data import corpus
from tp_layers.recipes.data.batches import IGNORED, Text
from tp_layers.recipes.data.tokenizer import load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.recipe import Recipe

from commands import SMALL, metrics, run

BYTES = load_tokenizer("bytes")
TEXT = "Ça va?\n\n日本語 and\u2028more 🙂\n" * 5000  # several blocks
RECORDS = '{"text": "één"}\n\n  \n{"text": "two\u2028", "id": 2}\n{"text": ""}'
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def tokens_of(path, tokenizer=BYTES, field="text"):
    corpus.prepare(str(path), prefix := str(path.parent / "prepared"), tokenizer, field)
    return corpus.open_corpus(prefix, tokenizer).tokens


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(tmp_path, form):
    for name, text, wanted in (
        ("mon café.txt", TEXT, TEXT),
        ("a b.JSONL.gz", RECORDS, "één\ntwo\u2028\n"),
    ):
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
        assert bytes(tokens_of(tmp_path / name).tolist()).decode() == wanted


@pytest.mark.parametrize(
    "name, content, message",
    [
        (
            "a.txt",
            b"ok\n" * 50_000 + "café".encode("latin-1"),
            "a.txt, line 50001: not valid UTF-8",
        ),
        ("a.txt", b"some text\0\0", "line 1: a NUL byte"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], "gzip data is damaged"),
        ("a.txt", b"", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"Text": "a"}', "line 1: no field 'text'.*did you mean 'Text'"),
        ("a.jsonl", b'{"text": 1}', "must be a string or a list of messages, got 1"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.json", b'[["a"]]', "expected a JSON object, got a list"),
    ],
    ids=range(9),
)
def test_bad_files_get_their_line_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        tokens_of(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir() if "-lock" not in path.name] == [name]


def test_a_folder_becomes_megatron_documents(tmp_path):
    (data := tmp_path / "data/sub").mkdir(parents=True)
    (data / "b.jsonl").write_text('{"body": "bb"}\n{"body": "c"}\n')
    (data.parent / "a.txt").write_text("a\n")
    (data / ".DS_Store").write_bytes(b"\0\1")
    run("prepare", data.parent, "--field body --out", tmp_path / "out").ok()
    dataset = IndexedDataset(str(tmp_path / "out"))
    assert [bytes(dataset[i].tolist()) for i in range(len(dataset))] == [b"a\n", b"bb\n", b"c\n"]
    assert dataset.document_indices.tolist() == [0, 1, 2, 3]


@pytest.fixture
def bpe(tmp_path):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(
        [TEXT], vocab_size=300, special_tokens=["<|endoftext|>"], show_progress=False
    )
    inner.save(str(tmp_path / "my tokenizer.json"))
    return inner, tmp_path / "my tokenizer.json"


def test_streaming_gives_the_tokens_of_the_whole_text(tmp_path, bpe):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    tokenizer = load_tokenizer(str(bpe[1]))
    tokens = tokens_of(tmp_path / "a.txt", tokenizer)
    assert tokens.tolist() == [*bpe[0].encode(TEXT).ids, 0]
    assert tokenizer.count_bytes(tokens) == len(TEXT.encode())
    with pytest.raises(UserError, match="another tokenizer"):
        corpus.open_corpus(str(tmp_path / "prepared"), BYTES)


def test_streaming_adds_no_spaces_for_a_tokenizer_that_prepends_one(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "a": 1, "b": 2}, []))
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer = tokenizers.normalizers.Sequence(steps)
    inner.save(str(tmp_path / "llama2.json"))
    (tmp_path / "a.txt").write_text(text := "ab ba " * 40_000)
    tokens = tokens_of(tmp_path / "a.txt", load_tokenizer(str(tmp_path / "llama2.json")))
    assert tokens.tolist() == inner.encode(text).ids


def test_training_on_prepared_data_equals_training_on_the_text(tmp_path, bpe):
    (text := tmp_path / "a.txt").write_text(TEXT, "utf-8")
    run("prepare", text, "--tokenizer", bpe[1], "--out", tmp_path / "ready").ok()
    for name in ("a.txt", "ready.bin"):
        run(
            "train gpt-tiny",
            SMALL,
            "--steps 2 --tokenizer",
            bpe[1],
            "--data",
            tmp_path / name,
            "--out",
            tmp_path / name[0],
        ).ok()
    assert metrics(tmp_path / "a", "loss") == metrics(tmp_path / "r", "loss")
    (tmp_path / "ready.bin").write_bytes(b"xx")
    with pytest.raises(UserError, match=r"ready\.bin has 2 bytes"):
        corpus.open_corpus(str(tmp_path / "ready"), load_tokenizer(str(bpe[1])))


def test_a_short_corpus_is_refused_and_blocks_no_retry(tmp_path):
    (text := tmp_path / "a.txt").write_text("short")
    command = "train gpt-tiny", SMALL, "--steps 1 --tp 2 --data", text, "--out", tmp_path / "run"
    assert "too short" in run(*command, ranks=2).error()
    text.write_text("long enough " * 7)
    run(*command, ranks=2).ok()


def test_preparing_streams(tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"text": "word " * 2000}) + "\n") * 3000)
    (tmp_path / "a.txt").write_text("word " * 6_000_000)
    tracemalloc.start()
    for name in ("a.jsonl", "a.txt"):
        assert len(tokens_of(tmp_path / name)) >= 30_000_000
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


def test_an_epoch_and_an_evaluation_see_each_token_once():
    text = Text(np.arange(1001))
    batches = text.training_batches(Recipe(batch=5, context=10))
    assert sorted(np.concatenate([batches(step).labels.ravel() for step in range(1, 21)])) == list(
        range(1, 1001)
    )
    assert not batches(21).continues and (batches(1).tokens != batches(21).tokens).any()
    labels = np.concatenate([batch.labels.ravel() for batch in text.evaluation_batches(3, 7)])
    assert sorted(labels[labels != IGNORED]) == list(range(1, 1001))
