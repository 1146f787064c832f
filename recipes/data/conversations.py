"""A record's messages, checked and put in the form that chat templates read."""

import contextlib
import json
import reprlib
from typing import Any, NamedTuple

from tp_layers.recipes.errors import UserError, did_you_mean

LIMIT = 2_000_000  # characters. It is tokenized whole, at some hundred bytes of memory for each
Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def conversation_of(messages: Any, tools: Any, place: str) -> Conversation | None:
    """None if the assistant never speaks. `messages` and `tools` may still be JSON text."""
    try:
        messages, tools = _parsed(messages), _parsed(tools)
        whole = json.dumps([messages, tools], ensure_ascii=False, default=str)
        whole.encode()
    except UnicodeEncodeError:
        raise UserError(f"{place}: a message holds half of a surrogate pair") from None
    except RecursionError:
        raise UserError(f"{place}: the messages are nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{place}: the messages or tools are not valid JSON ({error})") from None
    if len(whole) > LIMIT:
        raise UserError(f"{place}: a conversation may have {LIMIT:,} characters; split this one")
    if tools and not _is_list_of_objects(tools):
        raise UserError(f"{place}: 'tools' must be a list of objects, got {reprlib.repr(tools)}")
    messages = [_message(m, f"{place}, message {n}") for n, m in enumerate(messages, 1)]
    if all(message["role"] != "assistant" for message in messages):
        return None
    return Conversation(place, messages, tools or None)


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"{place}: expected a role and a content, got {reprlib.repr(given)}")
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if not isinstance(role := message.get("role"), str):
        raise UserError(f"{place}: expected a role and a content, got {reprlib.repr(given)}")
    if (role := _SHAREGPT_ROLES.get(role, role)) not in _ROLES:
        hint = did_you_mean(role, _ROLES) or f"; the roles are {', '.join(_ROLES)}"
        raise UserError(f"{place}: unknown role {reprlib.repr(role)}{hint}")
    if message.get("weight", 1) != 1 and role == "assistant":
        raise UserError(f"{place}: 'weight' is not supported; all the assistant's turns count")
    if calls := message.pop("tool_calls", None):
        if not _is_list_of_objects(calls):
            raise UserError(f"{place}: 'tool_calls' must be a list of objects")
        message = {"content": "", **message, "tool_calls": [_parsed_call(call) for call in calls]}
    content: Any = message.get("content")
    if _is_list_of_objects(content) and all(isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"{place}: the content must be text, got {reprlib.repr(content)}")
    return message | {"role": role, "content": content}


def _parsed(value: Any) -> Any:
    return json.loads(value) if value and isinstance(value, str) else value


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's format has the arguments as JSON text, which a template would quote again."""
    with contextlib.suppress(KeyError, RecursionError, TypeError, ValueError):
        function = call["function"]
        return call | {"function": function | {"arguments": _parsed(function["arguments"])}}
    return call


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
