"""What a Hugging Face model has beside its shape, weights and tokenizer.

A run that starts from one keeps this in each checkpoint, for `generate` and `export`.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import torch

from tp_layers.recipes.data.hub import find_file
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.json_files import check_types, read_json

FORMAT = 1
_FILE = "origin.json"
_DTYPES = ("float32", "bfloat16", "float16")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# The generation settings that `generate` applies, and the types that each may have.
_SAMPLING: dict[str, tuple[type, ...]] = {
    "do_sample": (bool,),
    "temperature": (int, float),
    "top_k": (int,),
    "top_p": (int, float),
    "repetition_penalty": (int, float),
}
# Bookkeeping, and the lengths, in whose place there is --tokens.
_NO_EFFECT = re.compile("^(_|output_|return_|transformers_|max_)|cache|compile")
_OFF: tuple[object, ...] = (None, 0, 1, [])  # as in no_repeat_ngram_size = 0 and num_beams = 1


@dataclass(frozen=True)
class Origin:
    """The defaults are those of a model trained from scratch."""

    model_type: str = ""
    dtype: str = "float32"
    token_ids: dict[str, Any] = field(default_factory=dict)  # config.json's
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json

    @property
    def endings(self) -> list[int]:
        """The tokens that end a generated text."""
        return _as_list((self.token_ids | self.generation).get("eos_token_id"))

    @property
    def sampling(self) -> dict[str, Any]:
        """Those of `generate`'s settings that the model gives a value."""
        given = {k: v for k, v in self.generation.items() if k in _SAMPLING and v is not None}
        if (samples := given.pop("do_sample", None)) is not None:
            given["temperature"] = given.get("temperature", 1.0) if samples else 0.0
        return given

    @property
    def unapplied(self) -> list[str]:
        """Its generation settings that change the text, but that `generate` does not have."""
        active = {key for key, value in self.generation.items() if value not in _OFF}
        return sorted(k for k in active - {*_SAMPLING, *_TOKEN_IDS} if not _NO_EFFECT.search(k))

    def without_tokens(self) -> "Origin":
        """For another tokenizer, to which the ids would mean something else."""
        sampling = {k: v for k, v in self.generation.items() if k in _SAMPLING}
        return dataclasses.replace(self, token_ids={}, generation=sampling)

    def ending_also_at(self, *tokens: int | None) -> "Origin":
        endings = [t for t in dict.fromkeys([*self.endings, *tokens]) if t is not None]
        if endings == self.endings:
            return self
        return dataclasses.replace(self, generation=self.generation | {"eos_token_id": endings})

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps({"format": FORMAT, **vars(self)}, indent=2))


class _Stored(TypedDict):
    model_type: str
    dtype: str
    token_ids: dict
    generation: dict


def origin_of(model: str, config: dict[str, Any], stored_as: torch.dtype) -> Origin:
    """`config` is what the model's config.json holds."""
    token_ids = {key: config[key] for key in _TOKEN_IDS if key in config}
    _check_settings(token_ids, f"{model}'s config.json")
    if file := find_file(model, "generation_config.json"):
        generation = read_json(file)
    else:  # older models have these in their config
        generation = {key: config[key] for key in _SAMPLING if key in config}
    _check_settings(generation, file or f"{model}'s config.json")
    dtypes = (config.get("dtype"), config.get("torch_dtype"), str(stored_as).removeprefix("torch."))
    dtype = next((name for name in dtypes if name in _DTYPES), "float32")
    return Origin(config["model_type"], str(dtype), token_ids, generation)


def load_origin(checkpoint: Path) -> Origin:
    if not (file := checkpoint / _FILE).is_file():
        return Origin()
    stored = read_json(file, FORMAT)
    check_types(stored, _Stored, file)
    if stored["dtype"] not in _DTYPES:
        raise UserError(f"{file} is damaged: dtype must be one of {', '.join(_DTYPES)}")
    for key in ("token_ids", "generation"):
        _check_settings(stored[key], file)
    return Origin(**{key: stored[key] for key in vars(Origin())})


def _check_settings(settings: dict[str, Any], place: object) -> None:
    for key, value in settings.items():
        if key in _TOKEN_IDS and any(type(token) is not int for token in _as_list(value)):
            raise UserError(f"{place}: {key} must be a token's id or a list, got {value!r:.80}")
        if key in _SAMPLING and type(value) not in (*_SAMPLING[key], type(None)):
            wanted = _SAMPLING[key][-1].__name__
            raise UserError(f"{place}: {key} must be of type {wanted}, got {value!r:.80}")


def _as_list(ids: Any) -> list[Any]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
