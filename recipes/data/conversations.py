"""A record's messages, checked and put in the one form that chat templates are given."""

import json
import reprlib
from typing import Any, NamedTuple

from tp_layers.recipes.data import layouts
from tp_layers.recipes.data.layouts import parsed
from tp_layers.recipes.errors import UserError, did_you_mean

LIMIT = 2_000_000  # characters. It is tokenized whole, at some hundred bytes of memory for each
REASONING = ("reasoning_content", "thinking", "reasoning", "thought")  # the first is ours
Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_OTHER_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "tool_response"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# A weight of 1 leaves a turn as it is. A switch of 1 asks for it to be learnt, whoever speaks.
_WEIGHTS = ("weight", "loss_weight", "step_loss_mask")
_SWITCHES = ("loss_mask", "loss", "train")
_TEXT_PARTS = (None, "text", "input_text", "output_text")


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    learnt: tuple[int, ...] = ()  # the indices of the answers that count in the loss
    options: dict[str, Any] | None = None  # for the template


def conversation_of(fields: dict[str, Any], name: str, place: str) -> Conversation | None:
    """None if it has no answer to learn. `fields` and `name` are as for `messages_of`."""
    try:
        conversation = _conversation(fields, name, place)
        whole = json.dumps(conversation, ensure_ascii=False, default=str)
        whole.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: a message holds half of a surrogate pair") from None
    except RecursionError:
        raise UserError(f"{place}: the messages are nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{place}: messages, tools or calls are not valid JSON ({error})") from None
    if len(whole) > LIMIT:
        raise UserError(f"{place}: a conversation may have {LIMIT:,} characters; split this one")
    return conversation if conversation.learnt else None


def _conversation(fields: dict[str, Any], name: str, place: str) -> Conversation:
    given = layouts.messages_of(fields, name, place)
    weights = _record_weights(fields, len(given), place)
    turns = [_turn(message, f"{place}, message {n}") for n, message in enumerate(given, 1)]
    turns = [(m, counts and weight) for (m, counts), weight in zip(turns, weights, strict=True)]
    for key in layouts.SYSTEM:
        if fields.get(key):
            system = _turn({"role": "system", "content": fields[key]}, f"{place}, field {key!r}")
            turns = turns if turns[:1] == [system] else [system, *turns]
    options = parsed(fields.get("chat_template_kwargs")) or None
    if not isinstance(options, dict | None):
        raise UserError(f"{place}: 'chat_template_kwargs' must be an object")
    learnt = tuple(index for index, (_, counts) in enumerate(turns) if counts)
    return Conversation(place, [m for m, _ in turns], _tools(fields, place), learnt, options)


def _record_weights(fields: dict[str, Any], count: int, place: str) -> list[bool]:
    """One for the whole record, or one for each message."""
    weights = [True] * count
    for key in layouts.WEIGHTS:
        if (value := fields.get(key)) in (None, ""):
            continue
        values = parsed(value)
        if not (isinstance(values, list) and len(values) == count):
            values = [values] * count
        weights = [_is_on(v, key, place) and w for v, w in zip(values, weights, strict=True)]
    return weights


def _tools(fields: dict[str, Any], place: str) -> list[dict[str, Any]] | None:
    tools = _objects(fields.get("tools"), "tools", place)
    functions = _objects(fields.get("functions"), "functions", place)
    return tools + [{"type": "function", "function": function} for function in functions] or None


def _turn(given: Any, place: str) -> tuple[Message, bool]:
    """A message, and whether it is an answer to learn."""
    items = given.items() if isinstance(given, dict) else ()
    message = {key: value for key, value in items if value is not None}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if not isinstance(written := message.get("role"), str):
        raise UserError(f"{place}: expected a role and a content, got {reprlib.repr(given)}")
    written = written.strip().lower()
    role = message["role"] = _OTHER_ROLES.get(written, written)
    if role not in _ROLES:
        hint = did_you_mean(role, _ROLES) or f"; the roles are {', '.join(_ROLES)}"
        raise UserError(f"{place}: unknown role {reprlib.repr(role)}{hint}")
    counts = _counts(message, place)

    calls = _objects(message.pop("tool_calls", None), "tool_calls", place)
    calls += _objects(message.pop("function_call", None), "function_call", place)
    if written in ("function_call", "tool_call"):
        calls += _objects(message.pop("content", None), "value", place)
    reasoning = [message.pop(key, None) for key in REASONING]
    if refusal := message.pop("refusal", None):
        message["content"] = message.get("content") or refusal
    content = message.get("content", "" if calls or any(reasoning) else None)
    if isinstance(content, list):
        content, thought = _joined_parts(content, place)
        reasoning.append(thought)
    reasoning = [text for at, text in enumerate(reasoning) if text and text not in reasoning[:at]]
    for text in (content, *reasoning):
        if not isinstance(text, str):
            raise UserError(f"{place}: the content must be text, got {reprlib.repr(text)}")

    message["content"] = content
    if reasoning:
        message[REASONING[0]] = "\n".join(reasoning)
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    return message, counts


def _counts(message: Message, place: str) -> bool:
    """Takes the marks out of the message."""
    marks = {
        key: _is_on(message.pop(key), key, place) for key in _WEIGHTS + _SWITCHES if key in message
    }
    if "masked" in message:  # torchtune's
        marks["masked"] = not _is_on(message.pop("masked"), "masked", place)
    if message.get("train_detail"):
        raise UserError(f"{place}: 'train_detail' marks parts of a turn, and only turns can be")
    if message["role"] == "assistant":
        return all(marks.values())
    if asked := [key for key in _SWITCHES if marks.get(key)]:
        raise UserError(
            f"{place}: {asked[0]!r} asks to learn a {message['role']}'s turn, and only the "
            "assistant's can be; set it to 0"
        )
    return False


def _is_on(value: Any, key: str, place: str) -> bool:
    if not isinstance(value, int | float) or value not in (0, 1):
        raise UserError(f"{place}: {key!r} must be 0 or 1, got {reprlib.repr(value)}")
    return bool(value)


def _joined_parts(parts: list[Any], place: str) -> tuple[str, str]:
    """The text, and the reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        given = part if isinstance(part, dict) else {"text": part}
        kind = given.get("type")
        text = given.get("text", given.get(str(kind)))
        if not isinstance(text, str) or kind not in (*_TEXT_PARTS, *REASONING):
            raise UserError(f"{place}: the content must be text, got the part {reprlib.repr(part)}")
        if any(given.get(key) not in (None, 1) for key in _WEIGHTS + _SWITCHES):
            raise UserError(f"{place}: a part of it is marked for the loss, and only turns can be")
        (thoughts if kind in REASONING else texts).append(text)
    return "".join(texts), "".join(thoughts)


def _call(call: dict[str, Any], place: str) -> dict[str, Any]:
    """With its arguments as an object, as transformers has them."""
    if "function" not in call:
        named = {key: value for key, value in call.items() if key not in ("id", "type")}
        call = {key: call[key] for key in call.keys() - named.keys()} | {"function": named}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{place}: a tool call must have a name, got {reprlib.repr(function)}")
    function = dict(function)
    arguments = parsed(function.pop("arguments", None) or function.pop("parameters", None)) or {}
    if not isinstance(arguments, dict):
        raise UserError(
            f"{place}: a call's arguments must be an object, got {reprlib.repr(arguments)}"
        )
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _objects(value: Any, key: str, place: str) -> list[dict[str, Any]]:
    value = parsed(value) or []
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{place}: {key!r} must hold objects, got {reprlib.repr(value)}")
    return items
