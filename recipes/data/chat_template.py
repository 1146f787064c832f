"""Conversations as tokens, by a model's chat template, and which of those the assistant says."""

import functools
import re
from typing import Any

import numpy as np

from tp_layers.recipes.data.conversations import Conversation, Message
from tp_layers.recipes.errors import UserError

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ue000\ue001\ue002"  # private-use characters, which no template writes itself


class ChatTemplate:
    def __init__(self, inner: Any, template: str | dict[str, str], named: dict[str, str]) -> None:
        """`inner` is a tokenizers.Tokenizer. `named` has the template's bos_token and the like."""
        from transformers import PreTrainedTokenizerFast

        self._inner, self._named = inner, named
        self._added = {id: token.content for id, token in inner.get_added_tokens_decoder().items()}
        self._theirs = PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)

    def prompt(self, messages: list[Message]) -> list[int]:
        text = self._apply(Conversation("", messages), add_generation_prompt=True)
        return self._inner.encode(text, add_special_tokens=False).ids

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it is the assistant's."""
        self._check_calls(conversation)
        if self._has_markers(conversation):
            found = self._apply(conversation, tokenize=True, return_assistant_tokens_mask=True)
            return np.array(found["input_ids"], np.int32), np.array(found["assistant_masks"], bool)
        text = self._apply(conversation)
        encoding = self._inner.encode(text, add_special_tokens=False)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
        said = np.zeros(len(starts), bool)
        for turn, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                start, stop = self._span(conversation, turn, text)
                said |= (stops > start) & (starts < stop)
        return np.array(encoding.ids, np.int32), said

    @property
    def end_of_turn(self) -> int | None:
        return self._ending[2]

    @functools.cached_property
    def _ending(self) -> tuple[str, str, int | None]:
        """What follows a last answer: up to its first added token, after that, and that token."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        rest = self._apply(Conversation("", exchange)).partition(_STAND_IN)[2]
        for id in self._inner.encode(rest, add_special_tokens=False).ids:
            if (token := self._added.get(id, "")).strip() and token in rest:
                before, _, after = rest.partition(token)
                return before + token, after, id
        return rest, "", None

    def _span(self, conversation: Conversation, turn: int, text: str) -> tuple[int, int]:
        """The characters of `text` that a model must write at `turn`: from the generation prompt
        to the token that ends the turn."""
        messages, separator = conversation.messages, self._ending[1]

        def render(messages: list[Message], **options: bool) -> str:
            return self._apply(conversation._replace(messages=messages), **options)

        prompt = render(messages[:turn], add_generation_prompt=True) if turn else None
        answered = render(messages[: turn + 1]).removesuffix(separator)
        start = len(prompt) if prompt is not None and text.startswith(prompt) else None
        stop = len(answered) if text.startswith(answered) else None
        if start is None or stop is None:
            # Some templates write a turn differently once others follow: Qwen3's drops reasoning,
            # and Mistral's moves the system prompt. Another answer in its place shows where it is.
            other = {"role": "assistant", "content": _STAND_IN}
            whole = render([*messages[:turn], other, *messages[turn + 1 :]])
            before, found, after = whole.partition(_STAND_IN)
            if found and start is None:
                start = _shared_length(before, text)
            if found and stop is None and text.endswith(after := self._after_end_of_turn(after)):
                stop = len(text) - len(after)
        if start is None or stop is None or start > stop:
            raise UserError(
                f"{conversation.place}: cannot tell where the chat template puts message "
                f"{turn + 1}; wrap the assistant's turns in {{% generation %}} in the template"
            )
        return start, stop

    def _check_calls(self, conversation: Conversation) -> None:
        """A template that knows no tools would teach an empty answer in place of each call."""
        messages = [
            {k: v for k, v in m.items() if k != "tool_calls"} for m in conversation.messages
        ]
        if messages == conversation.messages:
            return
        try:
            without = self._apply(conversation._replace(messages=messages))
        except UserError:  # it misses them
            return
        if without == self._apply(conversation):
            raise UserError(f"{conversation.place}: the chat template leaves out the tool calls")

    def _after_end_of_turn(self, text: str) -> str:
        """`text` follows an answer. An earlier one may end with another token than the last."""
        if text.startswith(closing := self._ending[0]):
            return text[len(closing) :]
        return text.removeprefix(next((t for t in self._added.values() if text.startswith(t)), ""))

    def _has_markers(self, conversation: Conversation) -> bool:
        try:
            template = self._theirs.get_chat_template(tools=conversation.tools)
        except ValueError:
            raise UserError("none of the tokenizer's chat templates is named 'default'") from None
        return bool(_GENERATION_MARKER.search(template))

    def _apply(self, conversation: Conversation, tokenize: bool = False, **options: bool) -> Any:
        place, messages, tools = conversation
        try:
            return self._theirs.apply_chat_template(
                messages, tools=tools, tokenize=tokenize, **options, **self._named
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = str(error).strip().partition("\n")[0]
            raise UserError(f"{place}{': ' * bool(place)}the chat template says: {cause}") from None


def _shared_length(one: str, other: str) -> int:
    """Of the start that two texts have in common."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
