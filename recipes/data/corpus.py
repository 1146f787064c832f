"""Tokens on disk, in Megatron's .bin/.idx format, with a description of what made them."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch.distributed as dist
import xxhash
from megatron.core.datasets.indexed_dataset import IndexedDataset
from tqdm import tqdm

from tp_layers.recipes.data.batches import Corpus, Examples, Text, check_ids
from tp_layers.recipes.data.documents import Document, read_documents
from tp_layers.recipes.data.formats import refuse_lfs_pointer
from tp_layers.recipes.data.index import dtype_of, read_bounds
from tp_layers.recipes.data.prefixes import (
    DESCRIPTION,
    MASK,
    files_of_prefix,
    locked_draft,
    publish,
)
from tp_layers.recipes.data.sources import Listing, list_files
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.data.tokenizing import write_tokens
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.json_files import check_types, read_json

FORMAT = 2


class _Description1(TypedDict):
    tokens: int
    tokenizer: str


class _Description2(_Description1):
    chat: bool
    digest: str


_KEYS = {1: _Description1, 2: _Description2}  # by format


def prepare(data: str, prefix: str, tokenizer: Tokenizer, field: str, replace: bool = True) -> int:
    """Returns the number of tokens. `replace` allows for an earlier corpus of ours at `prefix`."""
    with locked_draft(prefix) as draft:
        _check_free(prefix, replace)
        if data and Path(data).is_fifo():
            listing, count = _write_pipe(Path(data), draft, tokenizer, field)
        elif data:
            listing, count = _write_files(Path(data), draft, tokenizer, field)
        else:
            listing, count = Listing(Path(), [], {}), write_tokens(_help(), tokenizer, draft)
        if not dist.is_initialized() or dist.get_rank() == 0:
            sys.stderr.writelines(f"{line}\n" for line in listing.report())
        if not count:
            raise UserError(f"{data} holds no text")
        chat = os.path.exists(draft + MASK)
        description = {
            "format": FORMAT,
            "tokens": count,
            "tokenizer": tokenizer.fingerprint,
            "chat": chat,
            "digest": _digest(draft, chat),
            "read": {listing.name(source.path): source.format for source in listing.sources},
            "skipped": {listing.name(path): reason for path, reason in listing.skipped.items()},
        }
        Path(draft + DESCRIPTION).write_text(json.dumps(description, indent=1))
        _check_free(prefix, replace)  # hours may have passed
        publish(draft, prefix)
    return count


def open_corpus(prefix: str, tokenizer: Tokenizer) -> Corpus:
    """Maps the tokens into memory, and reads none of them yet."""
    corpus, description = _open_described(prefix)
    # Format 1 knew a tokenizer by its tokenizer.json alone.
    older = [tokenizer.file_fingerprint] if description.get("format") == 1 else []
    if description and description["tokenizer"] not in [tokenizer.fingerprint, *older]:
        raise UserError(f"{prefix} was prepared with another tokenizer; pass it as --tokenizer")
    return corpus


def digest(prefix: str) -> str:
    """Of all that training reads. Refuses a corpus that has changed since it was prepared."""
    corpus, description = _open_described(prefix)
    found = _digest(prefix, isinstance(corpus, Examples))
    if description.get("digest", found) != found:
        raise UserError(f"{prefix} has changed since it was prepared, or is damaged")
    return found


def matches(prefix: str, stored: object) -> bool:
    """`stored` is a digest, or what a format-1 checkpoint has: a count and a sample's checksum."""
    found = digest(prefix)
    if isinstance(stored, str):
        return stored == found
    tokens = _open_described(prefix)[0].tokens
    sample = tokens[:: max(1, len(tokens) // 4096)].astype("<i8")
    return stored == [len(tokens), zlib.crc32(sample.tobytes())]


def _check_free(prefix: str, replace: bool) -> None:
    with contextlib.suppress(UserError):
        if _read_description(prefix):
            if not os.path.lexists(f"{prefix}.idx"):  # ours, and unfinished
                return
            if replace and digest(prefix):  # ours, and not since replaced by another tool's
                return
    for path in reversed(files_of_prefix(prefix)):
        if os.path.lexists(path):
            raise UserError(f"{path} exists: remove it, or pass another --out")


def _write_files(data: Path, draft: str, tokenizer: Tokenizer, field: str) -> tuple[Listing, int]:
    listing = list_files(data, field)
    with tqdm(
        total=sum(source.path.stat().st_size for source in listing.sources),
        unit="B",
        unit_scale=True,
        desc="tokenizing",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
    ) as bar:
        documents = (d for s in listing.sources for d in read_documents(s, field, bar.update))
        return listing, write_tokens(documents, tokenizer, draft)


def _write_pipe(pipe: Path, draft: str, tokenizer: Tokenizer, field: str) -> tuple[Listing, int]:
    """From a copy, since telling a format reads a file's start twice, and Parquet seeks."""
    copy = Path(draft).with_name("pipe") / pipe.name
    copy.parent.mkdir()
    with pipe.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    try:
        return _write_files(copy, draft, tokenizer, field)
    except UserError as error:
        raise UserError(str(error).replace(str(copy), str(pipe))) from None


def _help() -> Iterator[Document]:
    from pydoc_data.topics import topics

    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    yield Document("Python's help texts", [text])


def _read_description(prefix: str) -> dict[str, Any]:
    if not (path := Path(prefix + DESCRIPTION)).is_file():
        return {}
    description = read_json(path, *_KEYS)
    check_types(description, _KEYS[description["format"]], path)
    return description


def _open_described(prefix: str) -> tuple[Corpus, dict[str, Any]]:
    description = _read_description(prefix)
    if not description and os.path.exists(prefix + MASK):
        raise UserError(f"{prefix}{DESCRIPTION} is missing, which these conversations need")
    corpus = _open(prefix, description.get("chat", False))
    if description and description["tokens"] != len(corpus.tokens):
        raise UserError(
            f"{prefix} has changed since it was prepared: "
            f"it has {len(corpus.tokens)} tokens, and had {description['tokens']}"
        )
    return corpus, description


def _open(prefix: str, chat: bool) -> Corpus:
    for suffix in (".bin", ".idx", MASK) if chat else (".bin", ".idx"):
        if not os.path.isfile(prefix + suffix):
            raise UserError(f"{prefix}{suffix} is missing")
    try:
        index = IndexedDataset(prefix, mmap=False).index
        count = int(index.sequence_lengths.sum(dtype=np.int64))
    except (AssertionError, KeyError, OverflowError, ValueError, struct.error) as error:
        _refuse_pointer(f"{prefix}.idx")
        raise UserError(f"{prefix}.idx is damaged, or is not a Megatron index ({error})") from None
    if (dtype := np.dtype(index.dtype)).kind not in "iu":
        raise UserError(f"{prefix}.bin holds {dtype} values, not token ids")
    expected, size = count * dtype.itemsize, os.path.getsize(f"{prefix}.bin")
    if size != expected or not size:
        _refuse_pointer(f"{prefix}.bin")
        raise UserError(f"{prefix}.bin has {size} bytes, but its index describes {expected}")
    tokens = np.memmap(f"{prefix}.bin", dtype, "r")
    if not chat:
        return Text(tokens, functools.partial(_document_starts, prefix))
    edges = np.fromfile(prefix + MASK, "<i8")
    if not len(edges) or len(edges) % 2 or (np.diff(edges, prepend=0, append=count) < 0).any():
        raise UserError(f"{prefix}{MASK} is damaged")
    return Examples(tokens, np.concatenate([*read_bounds(prefix)]), edges.reshape(-1, 2))


def _document_starts(prefix: str) -> np.ndarray:
    index = IndexedDataset(prefix, mmap=False).index
    starts = np.concatenate([[0], index.sequence_lengths.cumsum(dtype=np.int64)])
    return starts[index.document_indices]


def _refuse_pointer(path: str) -> None:
    with open(path, "rb") as file:
        refuse_lfs_pointer(Path(path), file.read(1024).decode("latin-1"))


def _digest(prefix: str, chat: bool) -> str:
    """XXH3 is as fast as a disk. It is for accidents and edits, not for forgery."""
    dtype = dtype_of(prefix)
    hashed = xxhash.xxh3_128(dtype.name.encode())
    for block in _blocks(f"{prefix}.bin"):
        check_ids(np.frombuffer(block, dtype))
        hashed.update(block)
    if chat:
        bounds = (block.astype("<i8").tobytes() for block in read_bounds(prefix))
        for block in itertools.chain(bounds, _blocks(prefix + MASK)):
            hashed.update(block)
    return f"xxh3-128:{hashed.hexdigest()}"


def _blocks(path: str) -> Iterator[bytes]:
    """Read, and not mapped, since a map's pages would count as this process's."""
    with open(path, "rb") as file:
        yield from iter(functools.partial(file.read, 1 << 20), b"")
