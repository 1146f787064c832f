"""Conversations as tokens, by a model's chat template, and which of those the assistant says."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tp_layers.recipes.data.conversations import Conversation, Message
from tp_layers.recipes.data.rendering import Renderer
from tp_layers.recipes.errors import UserError

_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_STAND_IN = "\ue000\ue001\ue002"  # private-use characters, which no template writes itself


class ChatTemplate:
    def __init__(self, inner: Any, template: str | dict[str, str], named: dict[str, str]) -> None:
        """`inner` is a tokenizers.Tokenizer. `named` has the template's bos_token and the like."""
        self._inner = inner
        self._renderer = Renderer(inner, template, named)
        self._added = {id: token.content for id, token in inner.get_added_tokens_decoder().items()}
        self._eos = inner.token_to_id(named["eos_token"]) if "eos_token" in named else None

    def prompt(self, messages: list[Message]) -> list[int]:
        text = self._renderer.render(Conversation("", messages), add_generation_prompt=True)
        return self._inner.encode(text, add_special_tokens=False).ids

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids, and for each whether it counts in the loss."""
        text = self._renderer.render(conversation)
        self._renderer.check_complete(conversation, text)
        encoding = self._inner.encode(text, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32)
        starts, stops = np.array(encoding.offsets).reshape(-1, 2).T

        def tokens_of(turn: int) -> np.ndarray:
            start, stop = self._span(conversation, turn, text)
            return np.flatnonzero((stops > start) & (starts < stop))

        if _GENERATION_MARKER.search(self._renderer.source(conversation)):
            said = self._between_markers(conversation, tokens_of)
            if {self._eos, self.end_of_turn} & set(ids[said].tolist()):
                return ids, said
            answers = [tokens_of(turn) for turn in conversation.learnt]
        else:
            answers = [tokens_of(turn) for turn in conversation.learnt]
            said = np.zeros(len(ids), bool)
            said[np.concatenate(answers)] = True
        lasts = [answer[-1] for answer in answers if len(answer)]
        return self._with_stops(conversation.place, ids, said, lasts)

    def _between_markers(
        self, conversation: Conversation, tokens_of: Callable[[int], np.ndarray]
    ) -> np.ndarray:
        """What {% generation %} encloses, but for the answers that are not to be learnt."""
        options = {"tokenize": True, "return_assistant_tokens_mask": True}
        said = np.array(self._renderer.render(conversation, **options)["assistant_masks"], bool)
        roles = [message["role"] for message in conversation.messages]
        turns = [turn for turn, role in enumerate(roles) if role == "assistant"]
        if len(turns) == len(conversation.learnt):
            return said
        # Markers may enclose more than an answer, so each run of tokens goes with those it touches.
        runs = np.cumsum(np.diff(said, prepend=False) & said)
        wanted, unwanted = np.zeros((2, len(said)), bool)
        for turn in turns:
            (wanted if turn in conversation.learnt else unwanted)[tokens_of(turn)] = True
        return said & ~unwanted & np.isin(runs, runs[said & wanted])

    def _with_stops(
        self, place: str, ids: np.ndarray, said: np.ndarray, lasts: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A model must learn to stop. `lasts` has each answer's last token. If the template puts
        no token there, the tokenizer's end token follows."""
        if self.end_of_turn is not None:
            said[lasts] = True
            return ids, said
        if self._eos is None:
            raise UserError(
                f"{place}: the chat template ends an answer with no token, and the tokenizer has "
                "no eos_token to add, so a model could not learn to stop"
            )
        after = np.array(lasts, int) + 1
        return np.insert(ids, after, self._eos), np.insert(said, after, True)

    @property
    def end_of_turn(self) -> int | None:
        return self._ending[2]

    @functools.cached_property
    def _ending(self) -> tuple[str, str, int | None]:
        """What follows a last answer: up to its first added token, after that, and that token."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        rest = self._renderer.render(Conversation("", exchange)).partition(_STAND_IN)[2]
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
            return self._renderer.render(conversation._replace(messages=messages), **options)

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

    def _after_end_of_turn(self, text: str) -> str:
        """`text` follows an answer. An earlier one may end with another token than the last."""
        if text.startswith(closing := self._ending[0]):
            return text[len(closing) :]
        return text.removeprefix(next((t for t in self._added.values() if text.startswith(t)), ""))


def _shared_length(one: str, other: str) -> int:
    """Of the start that two texts have in common."""
    differing = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
