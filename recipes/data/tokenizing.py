"""Documents or conversations into a new .bin/.idx pair."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tp_layers.recipes.data.conversations import Conversation
from tp_layers.recipes.data.documents import Document
from tp_layers.recipes.data.index import write_pair
from tp_layers.recipes.data.pieces import Piece, cut_into_pieces
from tp_layers.recipes.data.prefixes import MASK
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError

_BATCH_CHARACTERS = 1 << 20  # tokenized at once, on all cores


def write_tokens(
    documents: Iterator[Document | Conversation], tokenizer: Tokenizer, prefix: str
) -> int:
    """Returns the number of tokens. Conversations get a mask as well."""
    if (first := next(documents, None)) is None:
        return 0
    dtype = np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.int32
    alike = _all_like(first, documents)
    if isinstance(first, Conversation):
        sequences = _of_conversations(alike, tokenizer, Path(prefix + MASK))
    else:
        sequences = _of_texts(alike, tokenizer)
    return write_pair(prefix, sequences, dtype)


def _all_like(first: Document | Conversation, others: Iterable[Any]) -> Iterator[Any]:
    for document in itertools.chain([first], others):
        if type(document) is not type(first):
            chat, text = (first, document) if isinstance(first, Conversation) else (document, first)
            raise UserError(
                f"{chat.place} is a conversation and {text.place} is text; "
                "a corpus holds one kind or the other"
            )
        yield document


def _of_conversations(
    conversations: Iterable[Conversation], tokenizer: Tokenizer, mask: Path
) -> Iterator[tuple[np.ndarray, bool]]:
    position = 0
    with mask.open("wb") as file:
        for conversation in conversations:
            ids, said = tokenizer.chat.encode(conversation)
            said[:1] = False  # nothing predicts the first token
            if not said.any():
                raise UserError(f"{conversation.place}: the chat template leaves out the answers")
            edges = np.flatnonzero(np.diff(said, prepend=False, append=False))
            file.write((position + edges).astype("<i8").tobytes())
            position += len(ids)
            yield ids, True


def _of_texts(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, bool]]:
    after_file = [] if tokenizer.end is None else [tokenizer.end]
    after_record = after_file or tokenizer.encode(["\n"])[0].tolist()
    pieces = (
        (piece, after_record if document.is_record else after_file)
        for document in documents
        for piece in cut_into_pieces(document, tokenizer)
    )
    while batch := _take_batch(pieces):
        encoded = tokenizer.encode([piece.text for piece, _ in batch])
        for (piece, end), ids in zip(batch, encoded, strict=True):
            start = tokenizer.start if piece.is_first else []
            parts: list[Any] = [start, ids[piece.lead_tokens :], end if piece.is_last else []]
            yield np.concatenate(parts, dtype=np.int32, casting="unsafe"), piece.is_last


def _take_batch(pieces: Iterator[tuple[Piece, list[int]]]) -> list[tuple[Piece, list[int]]]:
    batch, characters = [], 0
    for piece, end in pieces:
        batch.append((piece, end))
        if (characters := characters + len(piece.text) + 64) >= _BATCH_CHARACTERS:
            break
    return batch
