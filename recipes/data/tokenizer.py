"""Bytes, or any Hugging Face tokenizer, behind one interface."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from tp_layers.recipes.data import tokenizer_files
from tp_layers.recipes.data.chat_template import ChatTemplate
from tp_layers.recipes.data.conversations import Message
from tp_layers.recipes.errors import UserError

_USUAL_ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")


class Tokenizer:
    def __init__(self, inner: Any, settings: tokenizer_files.Settings) -> None:
        inner.no_truncation()
        inner.no_padding()
        inner.encode_special_tokens = settings.get("split_special_tokens") is True
        self._inner, self._settings = inner, dict(settings)
        if not (vocabulary := inner.get_vocab()):
            raise UserError("the tokenizer has no tokens")
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.is_bytes = self.vocab_size == 256 and vocabulary == _byte_vocabulary()
        self._named = _named_tokens(settings)
        endings = (self._named.get("eos_token"), *_USUAL_ENDINGS)
        if ending := next((token for token in endings if token in vocabulary), None):
            self._named["eos_token"] = self._settings["eos_token"] = ending
        self.end: int | None = vocabulary.get(ending)
        self.bos: int | None = vocabulary.get(self._named.get("bos_token"))
        self.pad: int | None = vocabulary.get(self._named.get("pad_token"))
        # What the model expects at the start of a text, such as Llama's BOS.
        probe = inner.encode("a")
        self.start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]

    @property
    def fingerprint(self) -> str:
        return tokenizer_files.vocabulary_hash(self._inner)

    @property
    def file_fingerprint(self) -> str | None:
        """Without the tokens that other files add to tokenizer.json, if they add any."""
        return self._settings.get(tokenizer_files.FILE_VOCABULARY)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def token_starts(self, text: str) -> list[int]:
        """For each of the text's tokens, the character where it starts."""
        return [start for start, _ in self._inner.encode(text, add_special_tokens=False).offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def decode_stream(self, prompt: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids` after `prompt`, each character as soon as it is whole."""
        stream = tokenizers.decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        unsaid = []
        for id in ids:
            unsaid.append(id)
            if text := stream.step(self._inner, id):
                unsaid.clear()
                yield text
        if text := self.decode(unsaid):  # it ends inside a character
            yield text

    def count_bytes(self, ids: np.ndarray) -> int:
        if self.is_bytes:
            return len(ids)
        blocks = (ids[start : start + (1 << 16)].tolist() for start in range(0, len(ids), 1 << 16))
        return sum(len(self.decode(block).encode()) for block in blocks)

    @functools.cached_property
    def chat(self) -> ChatTemplate:
        if not (template := self._settings.get("chat_template")):
            raise UserError(
                "the tokenizer has no chat template: pass an instruction-tuned model's as "
                "--tokenizer, or put a chat_template.jinja beside its tokenizer.json"
            )
        return ChatTemplate(self._inner, template, self._named)

    def chat_prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant answers. They need no `start` before them."""
        return self.chat.prompt(messages)

    @property
    def end_of_turn(self) -> int | None:
        """The token that the chat template puts after an answer, which need not be `end`."""
        return self.chat.end_of_turn if self._settings.get("chat_template") else None

    def save(self, folder: Path) -> None:
        tokenizer_files.write_tokenizer(self._inner, self._settings, folder)


def tokenizer_for(name: str, vocab_size: int) -> Tokenizer:
    """One that a model with that many tokens can read. 0 stands for a model not yet sized."""
    tokenizer = load_tokenizer(name)
    if 0 < vocab_size < (needed := tokenizer.vocab_size):
        raise UserError(f"the tokenizer has {needed} tokens, but the model only {vocab_size}")
    return tokenizer


def load_tokenizer(name: str) -> Tokenizer:
    if name != "bytes":
        return Tokenizer(*tokenizer_files.read_tokenizer(name))
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(_byte_vocabulary(), []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(inner, {})


def _named_tokens(settings: tokenizer_files.Settings) -> dict[str, str]:
    """bos_token and the like. A file gives each as its text, or as an object with a content."""
    given = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in given.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _byte_vocabulary() -> dict[str, int]:
    """Each byte's id is its value. ByteLevel spells unprintable bytes with letters from 256 on."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: ord(letter) for letter in alphabet if ord(letter) < 256}
    unprintable = sorted(set(range(256)) - set(vocabulary.values()))
    return vocabulary | dict(zip(alphabet[len(vocabulary) :], unprintable, strict=True))
