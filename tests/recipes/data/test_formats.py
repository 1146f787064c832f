"""One file, in each form that people have it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from tp_layers.recipes.data import records
from tp_layers.recipes.data.index import write_pair
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import zstd

TEXT = "Ça va?\n\n日本語 and\u2028more 🙂\n" * 5000  # several blocks
LINES = '{"text": "één"}\n\n  \n{"text": "two\u2028", "id": NaN}\n{"text": ""}{"text": null}'
SAVED_AS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "bzip2, joined": lambda text: b"".join(bz2.compress(t.encode()) for t in (text[:9], text[9:])),
    "zstd, joined": lambda text: b"".join(zstd.compress(t.encode()) for t in (text[:9], text[9:])),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them(tmp_path, text_of, form):
    for name, text, wanted in (
        ("mon café.txt", TEXT, TEXT),
        ("a b.JSONL.gz", LINES, "één\ntwo\u2028\n"),
        ("a.csv", 'id,text\n1,"é,\nb"\n', "é,\nb\n"),
    ):
        (tmp_path / name).write_bytes(SAVED_AS[form](text))
        assert text_of(tmp_path / name) == wanted


TEXTS = ["plain", 'a, b;\t"c"\nd', "", "007", "é🙂" * 70_000, "NA"]
ROWS = [{"id": number, "body": text} for number, text in enumerate(TEXTS)]
TABLE = pyarrow.Table.from_pylist(ROWS)


def as_csv(**options):
    writer = csv.DictWriter(file := io.StringIO(), ROWS[0], **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return file.getvalue().encode()


def as_parquet(table=TABLE, **options):
    pyarrow.parquet.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def as_arrow(start):
    with start(file := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 2)
    return file.getvalue()


RECORDS = {
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "indented array.json": json.dumps(ROWS, indent=2).encode(),
    "indented objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "commas.csv": as_csv(),
    "semicolons.csv": as_csv(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": as_csv(delimiter="\t"),
    "groups.parquet": as_parquet(row_group_size=2, compression="zstd"),
    "stream.arrow": as_arrow(pyarrow.ipc.new_stream),
    "file.arrow": as_arrow(pyarrow.ipc.new_file),
}


@pytest.mark.parametrize("name", RECORDS)
def test_records_are_told_by_their_content(tmp_path, text_of, name):
    for path in (tmp_path / name, tmp_path / "part-0", tmp_path / "a.txt", tmp_path / "a.json"):
        path.write_bytes(RECORDS[name])
        assert text_of(path, "body") == "".join(f"{text}\n" for text in TEXTS if text)


@pytest.mark.parametrize(
    "name, content, wanted",
    [
        ("a.csv", "sep=;\nMy title\n\nid; text ;;\n1;a, b;;\n;;;\n", "a, b\n"),
        ("a.csv", 'text\n"a, b"\nc\n', "a, b\nc\n"),
        ("a.csv", 'ID, "Text"\n1, "a, b"\n', "a, b\n"),
        ("a.tsv", "text\na, b\n", "a, b\n"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\t"b"\n', '"Hi," she said\n"b"\n'),
        ("a.json", '["a", "b"]', "a\nb\n"),
        ("a.txt", '{"a": 1} is an object.\n', None),
        ("a.txt", "[1] A footnote\n", None),
        ("a.txt", "text\nand more\n", None),
        ("a.txt", "Sound, text, images\nare media.\n", None),
        ("a.txt", "BZh is how bzip2 starts, and PAR1 Parquet\n", None),
    ],
)
def test_doubtful_files(tmp_path, text_of, name, content, wanted):
    (path := tmp_path / name).write_text(content)
    assert text_of(path) == (wanted or content)
    assert text_of(path, field="") == content


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as writer:
            writer.writestr("a.txt", "text")
    else:
        with tarfile.open(fileobj=file, mode=kind) as writer:
            writer.add(__file__, "a.txt")
    return file.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 255]) + data[at + 1 :]


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"
IMAGE = (Path(__file__).parents[3] / "docs/bench.png").read_bytes()[:999]
BAD = [
    ("a.txt", b"ok\n" * 50_000 + "café".encode("latin-1"), "a.txt, line 50001: not valid UTF-8"),
    ("a.txt", b"some\ntext\0\0", "line 2: a NUL byte"),
    ("a.txt", b"", "holds no text"),
    ("a.csv", b"\n", "holds no text"),
    ("a.gz", gzip.compress(TEXT.encode())[:-20], "gzip data is damaged"),
    ("a.xz", lzma.compress(b"text", preset=0)[:-9], "xz data is damaged"),
    ("a.bz2", flipped(bz2.compress(b"text"), 20), "bzip2 data is damaged"),
    ("a.zst", zstd.compress(TEXT.encode())[:-3], "zstd data is damaged"),
    ("a.zip", archive("zip"), "is an archive: unpack it"),
    ("a.jsonl", archive("w"), "is an archive: unpack it"),
    ("a.tgz", archive("w:gz"), "is an archive: unpack it"),
    ("picture", IMAGE, "is an image"),
    ("a.pdf", b"%PDF-1.4\n1 0 obj\n", "is a binary file.*Portable Document"),
    ("a.txt", POINTER, "Git LFS pointer.*git lfs pull"),
    ("a.parquet", POINTER, "Git LFS pointer"),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", b'{"text": "a"\n{"text": "b"}\n', "line 1: not valid JSON"),
    ("a.txt", b'{"texts": "a"}', "line 1: no field 'text'.*did you mean 'texts'"),
    ("a.jsonl", b'{"text": 1}', "must be a string or a list of messages, got 1"),
    ("a.jsonl", b'{"text": ["a"]}', r"must be a string or a list of messages, got \['a'\]"),
    ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
    ("a.jsonl", b"null", "expected a JSON object, got null"),
    ("a.jsonl", b'{"text": ' + b"[" * 200_000, "line 1: the JSON is nested too deeply"),
    ("a.jsonl", b'{"id": ' + b"1" * 5000 + b"}", "line 1: a number has too many digits"),
    ("a.json", b'[{"text": "a"},\n["b"]]', "line 2, record 2: expected a JSON object, got a list"),
    ("a.json", b'[{"text": "a"}', "ends inside its JSON array"),
    ("a.json", b'[{"text": "a"} {"text": "b"}]', "no ',' after record 1"),
    ("a.csv", b"kind,body\ntext,a\ntext,b\n", r"no field 'text' among \['kind', 'body'\]"),
    ("a.csv", b"text,text\na,b\n", "several columns are named 'text'"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells under a header of 2"),
    ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: a quote is not closed"),
    ("a.parquet", as_parquet(), r"no field 'text' among \['id', 'body'\]"),
    ("a.parquet", as_parquet()[:-9], "damaged or incomplete"),
    ("a.parquet", as_parquet(pyarrow.table({"text": [1.5]})), "row 1: field 'text' must be"),
    ("a.arrow", RECORDS["file.arrow"][:-9], "damaged or incomplete"),
]


@pytest.mark.parametrize("name, content, message", BAD, ids=range(len(BAD)))
def test_bad_files_get_their_place_and_cause(tmp_path, text_of, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        text_of(tmp_path / name)


def test_a_table_without_a_name_whose_first_row_is_long(tmp_path, text_of):
    (tmp_path / "part-0").write_text(f"text,id\n{'a' * 20_000},1\n")
    assert text_of(tmp_path / "part-0") == "a" * 20_000 + "\n"


def test_a_field_is_never_ignored(tmp_path, text_of):
    (tmp_path / "a.txt").write_text("just words\n")
    with pytest.raises(UserError, match=r"--field is 'body', but .* is plain text"):
        text_of(tmp_path / "a.txt", "body")


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


RECORD = json.dumps({"text": "word " * 2000})


@pytest.mark.parametrize(
    "name, start, repeated, end",
    [
        ("a.txt", "", "word " * 2000, ""),
        ("a.jsonl", "", RECORD + "\n", ""),
        ("a.json", "[", RECORD + ",", '""]'),
        ("a.csv", "text\n", "word " * 2000 + "\n", ""),
    ],
    ids=range(4),
)
def test_preparing_streams(tmp_path, prepared, peak_memory, name, start, repeated, end):
    with (tmp_path / name).open("w") as file:
        file.writelines([start, *[repeated] * 700, end])
    assert len(prepared(tmp_path / name).tokens) >= 7_000_000
    assert peak_memory() < 4 << 20


def test_the_index_is_megatrons_and_takes_no_memory(tmp_path, peak_memory):
    def sequences(count):
        return ((np.arange(n % 5), n % 3 == 2) for n in range(count))

    builder = IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", np.uint16)
    for ids, ends_document in sequences(30):
        builder.add_item(torch.from_numpy(ids))
        if ends_document:
            builder.end_document()
    builder.finalize(f"{tmp_path}/theirs.idx")
    write_pair(f"{tmp_path}/ours", sequences(30), np.uint16)
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (
            tmp_path / f"theirs.{suffix}"
        ).read_bytes()
    write_pair(f"{tmp_path}/many", sequences(60_000), np.uint16)
    assert peak_memory() < 400_000


@pytest.mark.parametrize("name, start", [("a.jsonl", b'{"text": "'), ("a.csv", b'text\n"')])
def test_a_huge_record_is_refused_unread(tmp_path, prepared, peak_memory, monkeypatch, name, start):
    monkeypatch.setattr(records, "LIMIT", 300_000)
    (path := tmp_path / f"{name}.gz").write_bytes(
        gzip.compress(start) + gzip.compress(b"a" * 100_000) * 2000
    )
    with pytest.raises(UserError, match=r"line .: a record may have 300,000 characters"):
        prepared(path)
    assert peak_memory() < 3 << 20


@pytest.mark.parametrize("size, place", [(2000, ", row 1"), (9000, ", from row 1")])
def test_a_huge_cell_of_a_table_is_refused(tmp_path, prepared, monkeypatch, size, place):
    monkeypatch.setattr(records, "LIMIT", 1000)
    table = pyarrow.table({"text": ["a" * size]})
    (tmp_path / "a").write_bytes(as_parquet(table, write_statistics=False))
    with pytest.raises(UserError, match=f"{place}: a record may have 1,000 characters"):
        prepared(tmp_path / "a")
