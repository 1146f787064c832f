"""Records in JSON: one on each line, in an array, or indented. Only one is in memory at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tp_layers.recipes.data import records
from tp_layers.recipes.data.records import Record
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import Advance
from tp_layers.recipes.text_files import read_blocks

_DECODER = json.JSONDecoder()
_CONTENT = re.compile(r"[^\s\ufeff]")  # files joined by `cat` keep their byte-order marks
_FIRST_RECORD = re.compile(r'\s*(\[\s*)?(?=\{\s*")')


def looks_like_json(head: str) -> bool:
    """Whether a text starts with a record, and goes on as only a file of records would."""
    if not (start := _FIRST_RECORD.match(head)):
        return False
    try:
        end = _DECODER.raw_decode(head, start.end())[1]
    except json.JSONDecodeError as error:
        return _wants_more(error)
    except (RecursionError, ValueError):  # the reader names the cause
        return True
    return head[end:].lstrip()[:1] in (",]" if start[1] else "{\ufeff")


def read_json_records(path: Path, field: str, advance: Advance) -> Iterator[Record]:
    """A bare string counts as a record with that text."""
    cursor = _Cursor(path, advance)
    while first := cursor.peek():
        for place, value in _elements(cursor) if first == "[" else [cursor.value()]:
            if isinstance(value, str):
                value = {field: value}
            elif not isinstance(value, dict):
                kind = "a list" if isinstance(value, list) else json.dumps(value)[:40]
                raise UserError(f"{place}: expected a JSON object, got {kind}")
            yield Record(place, value)


def _elements(cursor: "_Cursor") -> Iterator[tuple[str, Any]]:
    cursor.skip("[")
    number = 0
    while not cursor.skip("]"):
        if not cursor.peek():
            raise UserError(f"{cursor.place}: the file ends inside its JSON array")
        if number and not cursor.skip(","):
            raise UserError(f"{cursor.place}: not valid JSON (no ',' after record {number})")
        number += 1
        yield cursor.value(f", record {number}")


def _wants_more(error: json.JSONDecodeError) -> bool:
    """Whether the text may only have been cut short, at worst inside -Infinity or an escape."""
    return error.msg.startswith("Unterminated string") or error.pos > len(error.doc) - 12


class _Cursor:
    """A position in a file's text, of which it holds only the part that it needs."""

    def __init__(self, path: Path, advance: Advance) -> None:
        self._path, self._blocks = path, read_blocks(path, advance)
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character after any white space, or '' at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self, detail: str = "") -> tuple[str, Any]:
        self.peek()
        place = self.place + detail
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                if _wants_more(error) and len(self._text) - self._at > records.LIMIT:
                    raise records.too_long(place) from None
                if not (_wants_more(error) and self._read_more()):
                    near = error.doc[max(self._at, error.pos - 20) : error.pos + 20]
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise UserError(f"{place}: not valid JSON ({cause}, near {near!r})") from None
            except RecursionError:
                raise UserError(f"{place}: the JSON is nested too deeply") from None
            except ValueError:
                raise UserError(f"{place}: a number has too many digits") from None
        if end - self._at > records.LIMIT:
            raise records.too_long(place)
        self._move_to(end)
        return place, value

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that the attempts at a long record take linear time in all."""
        parts = [self._text[self._at :]]
        missing = min(len(parts[0]), records.LIMIT - len(parts[0]))
        for block in self._blocks:
            parts.append(block)
            if (missing := missing - len(block)) < 0:
                break
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1
