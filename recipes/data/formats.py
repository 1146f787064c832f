"""What a file holds: told by its first bytes, and by its name where those leave a doubt."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tp_layers.recipes.data import json_records, tables
from tp_layers.recipes.data.records import Record
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import COMPRESSED_SUFFIXES, Advance, open_bytes
from tp_layers.recipes.text_files import preview

TEXT = "text"
RECORD_READERS: dict[str, Callable[[Path, str, Advance], Iterator[Record]]] = {
    "JSON": json_records.read_json_records,
    "CSV": tables.read_csv_records,
    "Parquet": tables.read_parquet_records,
    "Arrow": tables.read_arrow_records,
}
_BY_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".csv", ".tsv"), "CSV"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".txt": TEXT,
}
_LFS_POINTER = re.compile(r"version https://git-lfs\.\S+\n(.*\n)*?oid sha256:")
_ARCHIVE = re.compile(r"zip|tar\b|rar\b|7z|compress|lz4|lzma")


class NotData(UserError):
    """A file of another kind, which a folder may hold beside its data."""

    def __init__(self, path: Path, kind: str, advice: str) -> None:
        super().__init__(f"{path} is {kind}: {advice}")
        self.kind = kind


def format_by_name(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return _BY_SUFFIX.get(path.suffix.lower())


def format_of(path: Path, field: str) -> str:
    """TEXT, or a key of RECORD_READERS. An empty `field` asks for plain text."""
    with open_bytes(path) as stream:
        head = stream.read(1 << 14)
    text, named = preview(head), format_by_name(path)
    refuse_lfs_pointer(path, text)
    if re.match(rb"PAR1[\0-\x1f]", head):
        return "Parquet"
    if re.match(rb"ARROW1\0\0|\xff{4}...\0", head, re.DOTALL):
        return "Arrow"
    is_garbled = b"\0" in head and "\ufffd" in text[: 1 << 12]  # it only starts like UTF-16
    if "\0" in text or is_garbled or head.startswith(b"%PDF-"):
        _refuse_binary(path, head, named)
        return named or TEXT  # damaged, and its reader will say where
    if not field:
        return TEXT
    if json_records.looks_like_json(text):
        return "JSON"
    if tables.looks_like_csv(text, field):
        return "CSV"
    return named or TEXT


def refuse_lfs_pointer(path: Path, head: str) -> None:
    if _LFS_POINTER.match(head):
        raise UserError(f"{path} is a Git LFS pointer, not the data: run `git lfs pull`")


def _refuse_binary(path: Path, head: bytes, named: str | None) -> None:
    import puremagic

    try:
        best = puremagic.magic_string(head)[0]
    except (puremagic.PureError, IndexError):
        best = None
    if best is None or len(best.byte_match.strip(b"\0")) < 3:  # fewer bytes match by chance
        if not named:
            raise NotData(path, "a binary file", "it holds no text or records")
    elif head.startswith(b"PK") and b".xml" in head[:100]:
        raise NotData(path, "an office document", "export it as CSV or plain text")
    elif head.startswith(b"PK") or _ARCHIVE.search(f"{best.extension} {best.mime_type}"):
        raise NotData(path, "an archive", "unpack it, and pass the folder")
    else:
        kind = "an image" if best.mime_type.startswith("image/") else "a binary file"
        raise NotData(path, f"{kind} ({best.name})", "only text and records can be read")
