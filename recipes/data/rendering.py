"""A conversation as the text of a chat template, with nothing left out.

Templates differ in how they want a call's arguments and the reasoning, and skip what they do not
know. Both are found out from what the template really writes.
"""

import copy
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from tp_layers.recipes.data.conversations import REASONING, Conversation, Message
from tp_layers.recipes.errors import UserError

_TAG = re.compile(r"<[^<>\s]*>")
_WORD = re.compile(r"[a-z0-9]+")
_QUESTION = {"role": "user", "content": "?"}


def _marker(number: int) -> str:
    """Digits, which no filter changes or escapes."""
    return f"8530{number:07}9217"


class Renderer:
    def __init__(self, inner: Any, template: str | dict[str, str], named: dict[str, str]) -> None:
        """`inner` is a tokenizers.Tokenizer. `named` has the template's bos_token and the like."""
        from transformers import PreTrainedTokenizerFast

        self._named = named
        self._theirs = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)

    def source(self, conversation: Conversation) -> str:
        try:
            return self._theirs.get_chat_template(tools=conversation.tools)
        except ValueError:
            raise UserError("none of the tokenizer's chat templates is named 'default'") from None

    def render(self, conversation: Conversation, **options: bool) -> Any:
        """`options` are those of transformers' `apply_chat_template`."""
        messages = [self._as_wanted(message, conversation) for message in conversation.messages]
        return self._apply(conversation._replace(messages=messages), **options)

    def check_complete(self, conversation: Conversation, text: str) -> None:
        """Each piece gets a marker, which must come out. A template may also keep only a piece's
        end, as Qwen3's does of an earlier answer, so its words must all be in `text`."""
        marked = copy.deepcopy(conversation)
        pieces = list(_pieces(marked))
        originals = [owner[key] for _, owner, key in pieces]
        for number, (_, owner, key) in enumerate(pieces):
            marker = _marker(number)
            owner[key] = owner[key] + marker if isinstance(owner[key], str) else {marker: marker}
        try:
            shown = self.render(marked)
        except UserError:  # it checks such a value, so it reads it
            shown = "".join(map(_marker, range(len(pieces))))
        for number, (what, _, _) in enumerate(pieces):
            if _marker(number) not in shown or not _has_words(text, originals[number]):
                raise UserError(
                    f"{conversation.place}: the chat template leaves out {what}; remove that, or "
                    "use a template that writes it"
                )

    def _as_wanted(self, message: Message, conversation: Conversation) -> Message:
        message = dict(message)
        has_tools = conversation.tools is not None  # which may choose another template
        if REASONING[0] in message:
            message[self._reasoning_key(has_tools)] = message.pop(REASONING[0])
        if "tool_calls" in message and self._wants_text(has_tools):
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return message

    @functools.cache  # noqa: B019 (a process has one or two)
    def _reasoning_key(self, has_tools: bool) -> str:
        probes = ((key, self._probe({key: _marker(0)}, has_tools)) for key in REASONING)
        return next((key for key, text in probes if _marker(0) in text), REASONING[0])

    @functools.cache  # noqa: B019
    def _wants_text(self, has_tools: bool) -> bool:
        """Whether it fails on an object of arguments, or prints that as Python does."""
        function = {"name": "f", "arguments": {"key": _marker(0)}}
        call = {"id": "123456789", "type": "function", "function": function}
        text = self._probe({"content": "", "tool_calls": [call]}, has_tools)
        if _marker(0) in text and "{'key'" not in text:
            return False
        calls = [_with_text_arguments(call)]
        return _marker(0) in self._probe({"content": "", "tool_calls": calls}, has_tools)

    def _probe(self, fields: Message, has_tools: bool) -> str:
        answer = {"role": "assistant", "content": "!"} | fields
        parameters = {"type": "object", "properties": {}}
        function = {"name": "f", "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": function}] if has_tools else None
        try:
            return self._apply(Conversation("", [_QUESTION, answer], tools))
        except UserError:
            return ""

    def _apply(self, conversation: Conversation, tokenize: bool = False, **options: bool) -> Any:
        place = conversation.place
        try:
            return self._theirs.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                tokenize=tokenize,
                **options,
                **self._named,
                **conversation.options or {},
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{place}{': ' * bool(place)}the chat template says: {cause}") from None


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def _pieces(conversation: Conversation) -> Iterator[tuple[str, dict[str, Any], str]]:
    """What it says: a description of each piece, and the dict and the key that hold it."""
    for tool in conversation.tools or ():
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            yield "the tools", function, "name"
    for index, message in enumerate(conversation.messages):
        where = f"message {index + 1} ({message['role']})"
        is_context = message["role"] == "assistant" and index not in conversation.learnt
        if is_context:  # its reasoning may be dropped, as it will be in use
            message["content"] = message["content"].rpartition("</think>")[2]
        if message["content"].strip():
            yield f"all or part of {where}", message, "content"
        if REASONING[0] in message and not is_context:
            yield f"the reasoning in {where}", message, REASONING[0]
        for call in message.get("tool_calls", ()):
            yield f"the tool calls in {where}", call["function"], "name"
            if call["function"]["arguments"]:
                yield f"the arguments of a call in {where}", call["function"], "arguments"


def _has_words(text: str, piece: Any) -> bool:
    """In any case, and without tags such as <think>, which a template may spell its own way."""
    if not isinstance(piece, str) or piece.strip() in text:
        return True
    lower = text.lower()
    return all(word in lower for word in set(_WORD.findall(_TAG.sub(" ", piece).lower())))
