"""A long text in pieces whose tokens, end to end, are those of the whole text.

A piece is tokenized behind a lead, the text just before it, and the lead's tokens are dropped.
So a tokenizer that treats the start of a text specially, as Llama 2's does, sees no new start.
The tokenizer itself is asked whether a cut changes anything.
"""

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tp_layers.recipes.data.documents import Document
from tp_layers.recipes.data.tokenizer import Tokenizer
from tp_layers.recipes.errors import UserError

_SIZE = 1 << 16  # characters in a piece, about
_UNBROKEN = 1 << 18  # so many without the end of a word are cut between any two tokens
_REACH = 256  # characters on each side of a cut that are checked
_TRIES = 32
_END_OF_WORD = re.compile(r"(?<=\w)\W")


class Piece(NamedTuple):
    text: str  # with its lead
    lead_tokens: int
    is_first: bool
    is_last: bool


def cut_into_pieces(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    text, lead_tokens, is_first = "", 0, True
    for block in document.blocks:
        if len(text) >= _SIZE and (found := _find_cut(text, tokenizer, document.place)):
            lead, cut = found
            yield Piece(text[:cut], lead_tokens, is_first, is_last=False)
            lead_tokens, is_first = len(tokenizer.encode([text[lead:cut]])[0]), False
            text = text[lead:]
        text += block
    yield Piece(text, lead_tokens, is_first, is_last=True)


def _find_cut(text: str, tokenizer: Tokenizer, place: str) -> tuple[int, int] | None:
    """Where the next lead starts, and where it ends. None asks for more text."""
    if tokenizer.is_bytes:
        return len(text), len(text)

    def ids(start: int, stop: int) -> list[int]:
        return tokenizer.encode([text[start:stop]])[0].tolist()

    ends = _END_OF_WORD.finditer(text, len(text) - _SIZE // 8, len(text) - _REACH)
    for cut in (end.start() for end in itertools.islice(ends, _TRIES)):
        before = ids(cut - _REACH, cut)
        if ids(cut - _REACH, cut + _REACH)[: len(before)] == before:
            return cut - _REACH, cut
    if len(text) < _UNBROKEN:
        return None
    # Within a word, tokens can depend on how far back it began, so all of it is checked.
    whole, starts = ids(0, len(text)), tokenizer.token_starts(text)
    last = bisect.bisect(starts, len(text) * 7 // 8) - 1  # the end may change with what follows
    for count in range(last, max(last // 2, last - _TRIES), -1):
        cut = starts[count]
        if cut <= starts[count - 1] or ids(0, cut) != whole[:count]:
            continue
        for lead in range(cut, max(0, cut - _TRIES), -1):
            if ids(lead, len(text))[len(ids(lead, cut)) :] == whole[count:]:
                return lead, cut
    raise UserError(
        f"{place}: {_UNBROKEN:,} characters on end cannot be cut without changing their tokens "
        f"(near {text[-20:]!r}); break them into words or records"
    )
