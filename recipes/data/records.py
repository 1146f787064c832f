"""What the readers of JSON and of tables share: records, and the field that is wanted of them."""

import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple

from tp_layers.recipes.data import layouts
from tp_layers.recipes.errors import UserError, did_you_mean

LIMIT = 32_000_000  # characters in a record, which is held in memory whole
DEFAULT_FIELD = "text"


class Record(NamedTuple):
    place: str  # for errors: the file, and the line or row
    fields: dict[str, Any]


def find_field(field: str, names: Collection[str]) -> str | None:
    """As `names` spells it, in whatever case. Conversations need no --field."""
    if field in names:
        return field
    spelled = {name.lower(): name for name in names}
    if field.lower() in spelled or field != DEFAULT_FIELD:
        return spelled.get(field.lower())
    return spelled.get(layouts.first_field(spelled) or "")


def require_field(field: str, names: Collection[str], place: str) -> str:
    if (found := find_field(field, names)) is None:
        hint = did_you_mean(field, names) or (
            "; choose one with --field, or pass --field '' to read files as plain text"
        )
        listed = reprlib.Repr()
        listed.maxlist = 20
        raise UserError(f"{place}: no field {field!r} among {listed.repr(list(names))}{hint}")
    return found


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a record may have {LIMIT:,} characters, and this one has more; "
        "split it, or save its text as a plain file, which may have any size"
    )
