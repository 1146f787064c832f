"""The layouts in which records hold a conversation, each as one list of messages."""

import json
import reprlib
from collections.abc import Collection
from typing import Any

from tp_layers.recipes.errors import UserError

# The fields that make a record a conversation, in the order in which they are looked for.
LAYOUTS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
)
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
WEIGHTS = ("weight", "loss_weight", "loss_mask", "step_loss_mask")


def first_field(names: Collection[str]) -> str | None:
    """Of the layout that these names have, in lower case."""
    return next((layout[0] for layout in LAYOUTS if set(layout) <= set(names)), None)


def fields_read(name: str) -> set[str]:
    """Of a record whose conversation starts in that field. Others, such as `id`, describe it."""
    answers = [layout[1] for layout in LAYOUTS if layout[0] == name and len(layout) > 1]
    beside = ("input", "context", "history", "label") if answers else ()
    return {name, *answers, *beside, *SYSTEM, *TOOLS, *WEIGHTS, "chat_template_kwargs"}


def messages_of(fields: dict[str, Any], name: str, place: str) -> list[Any]:
    """`fields` has lower-case keys, and `name` is its `first_field` or a list of messages."""
    layout = next((each for each in LAYOUTS if each[0] == name and set(each) <= set(fields)), ())
    if len(layout) < 2:
        messages = parsed(fields[name]) or []
        if not isinstance(messages, list):
            raise UserError(f"{place}: {name!r} must be a list, got {reprlib.repr(messages)}")
        return [parsed(m) if isinstance(m, str) and m.startswith("{") else m for m in messages]

    question = fields[name]
    answer = fields[layout[1]]
    if not isinstance(question, list):
        parts = [_text(fields, key, place) for key in (name, "input", "context")]
        question = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if not isinstance(answer, list):
        text = _text(fields, layout[1], place)
        answer = [{"role": "assistant", "content": text}] if text else []
    if fields.get("label") is False:  # trl's mark for an answer to avoid
        return []
    given = [
        message | {"weight": 0} if isinstance(message, dict) else message for message in question
    ]
    return [*_history(fields, place), *given, *answer]


def parsed(value: Any) -> Any:
    """A table without nested columns holds them as JSON text."""
    return json.loads(value) if value and isinstance(value, str) else value


def _text(fields: dict[str, Any], key: str, place: str) -> str:
    value = fields.get(key)
    if type(value) in (int, float):  # as the answer to a sum is, in a typed table
        return "" if value != value else json.dumps(value)  # pandas writes NaN for an empty cell
    if not isinstance(value, str | None):
        raise UserError(f"{place}: field {key!r} must be text, got {reprlib.repr(value)}")
    return value or ""


def _history(fields: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """Alpaca's earlier exchanges."""
    pairs = parsed(fields.get("history")) or []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise UserError(f"{place}: 'history' must be a list of [question, answer] pairs")
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": content} for pair in turns for role, content in pair]
