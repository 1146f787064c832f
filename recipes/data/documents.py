"""Users' files as a stream of texts and conversations."""

import itertools
import reprlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tp_layers.recipes.data import layouts, records
from tp_layers.recipes.data.conversations import Conversation, conversation_of
from tp_layers.recipes.data.formats import RECORD_READERS, TEXT
from tp_layers.recipes.data.records import Record
from tp_layers.recipes.data.sources import Source
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import Advance
from tp_layers.recipes.text_files import read_blocks

_BLOCK = 1 << 16
_FIELDS_SHOWN = 12
_LISTS = [layout[0] for layout in layouts.LAYOUTS if len(layout) == 1]


class Document(NamedTuple):
    place: str
    blocks: Iterable[str]  # its text, which may be larger than memory
    is_record: bool = False  # then nothing in the text separates it from the next


def read_documents(
    source: Source, field: str, advance: Advance
) -> Iterator[Document | Conversation]:
    """A text file is one document, and so is a record. Counts them in `source`."""
    if source.format == TEXT:
        blocks = read_blocks(source.path, advance)
        if first := next(blocks, ""):
            source.documents += 1
            yield Document(str(source.path), itertools.chain([first], blocks))
        return
    for record in RECORD_READERS[source.format](source.path, field, advance):
        if (document := _document_of(record, field)) is None:
            source.unused += 1
        else:
            source.documents += 1
            if isinstance(document, Conversation) and len(source.unread) < _FIELDS_SHOWN:
                known = layouts.fields_read(records.require_field(field, record.fields, "").lower())
                source.unread |= {name for name in record.fields if name.lower() not in known}
            yield document


def _document_of(record: Record, field: str) -> Document | Conversation | None:
    place, name = record.place, records.require_field(field, record.fields, record.place)
    value = record.fields[name]
    # A field that --field names is text, unless it holds messages or their JSON.
    is_json = name.lower() in _LISTS and isinstance(value, str) and value.startswith("[")
    is_list = isinstance(value, list) and all(isinstance(m, dict) for m in value[:1])
    is_found = name.lower() != field.lower()
    if is_json or is_list or (is_found and not (name.lower() in _LISTS and isinstance(value, str))):
        fields = {key.lower(): each for key, each in record.fields.items()}
        return conversation_of(fields, name.lower(), place)
    if value in (None, ""):
        return None
    if not isinstance(value, str):
        raise UserError(
            f"{place}: field {name!r} must be a string or a list of messages, "
            f"got {reprlib.repr(value)}"
        )
    if len(value) > records.LIMIT:
        raise records.too_long(place)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: field {name!r} holds half of a surrogate pair") from None
    blocks = (value[start : start + _BLOCK] for start in range(0, len(value), _BLOCK))
    return Document(place, blocks, is_record=True)
