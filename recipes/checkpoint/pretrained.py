"""A Hugging Face model's folder: its config and its weights, checked against each other."""

import dataclasses
import os
import re
from pathlib import Path
from typing import TypedDict

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.huggingface_config import config_from
from tp_layers.models.lm.huggingface_weights import source_from, their_names, their_shapes
from tp_layers.models.lm.stored import Source
from tp_layers.recipes.checkpoint.origin import Origin, origin_of
from tp_layers.recipes.data.hub import find_file
from tp_layers.recipes.errors import UserError, print_warning
from tp_layers.recipes.json_files import check_types, read_json

_HEAD = "lm_head.weight"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Older files hold these masks and tables, which follow from the config.
_BUFFER = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")


class _Index(TypedDict):
    weight_map: dict[str, str]


def open_pretrained(model: str) -> tuple[ModelConfig, Origin]:
    """Of the weights it reads the headers, and a tied head if that is stored as well."""
    if (file := find_file(model, "config.json")) is None:
        raise UserError(f"{model} is neither a run nor a Hugging Face model: it has no config.json")
    written = read_json(file)
    try:
        config = config_from(written)
    except ValueError as error:
        raise UserError(f"{file}: {error}") from None
    if find_file(model, "adapter_config.json"):
        raise UserError(f"{model} holds a PEFT adapter: merge it into the weights first")
    tensors = _map_tensors(model, config)
    embedding = tensors.get(_embedding_name(config))
    if config.tied and _differ(embedding, tensors.get(_HEAD)):
        _warn(f"{model} is said to be tied, but its {_HEAD} is not its embedding; keeping both")
        config = dataclasses.replace(config, tied=False)
    _check_tensors(model, config, tensors)
    return config, origin_of(model, written, tensors[_embedding_name(config)].dtype)


def pretrained_weights(model: str, config: ModelConfig) -> Source:
    return source_from(config, _map_tensors(model, config))


def _map_tensors(model: str, config: ModelConfig) -> dict[str, Tensor]:
    """By their full names. They are views of the mapped files, read only where they are used."""
    tensors: dict[str, Tensor] = {}
    for file, keys in _weight_files(model).items():
        try:
            with safe_open(file, "pt") as opened:
                tensors |= {key: opened.get_tensor(key) for key in keys or opened.keys()}
        except SafetensorError as error:
            with file.open("rb") as stream:
                if stream.read(23) == b"version https://git-lfs":
                    raise UserError(f"{file} is a Git LFS pointer: run `git lfs pull`") from None
            raise UserError(f"{file} is damaged: {error}") from None
    # A model saved without its head, as GPT-2's own files are, lacks the outer module's name.
    embedding = _embedding_name(config)
    outer = embedding.partition(".")[0] + "."
    if not any(key.startswith(outer) for key in tensors):
        tensors = {key if key == _HEAD else outer + key: t for key, t in tensors.items()}
    if config.tied and _HEAD in tensors:
        tensors.setdefault(embedding, tensors[_HEAD])
    return tensors


def _weight_files(model: str) -> dict[Path, list[str]]:
    """Each file, with the tensors that an index assigns to it."""
    if single := find_file(model, "model.safetensors"):
        return {single: []}
    if (index := find_file(model, "model.safetensors.index.json")) is None:
        raise UserError(f"{model} has no safetensors weights; pickled ones could run code")
    check_types(written := read_json(index), _Index, index)
    places, files = written["weight_map"], {}
    for name in sorted(set(places.values())):
        if (file := find_file(model, Path(name).name)) is None:
            raise UserError(f"{model}: the shard {name} is missing")
        files[file] = [key for key, place in places.items() if place == name]
    return files


def _check_tensors(model: str, config: ModelConfig, tensors: dict[str, Tensor]) -> None:
    unused = {key for key in tensors if key != _HEAD and not _BUFFER.search(key)}
    for key, shape in their_shapes(config):
        if (tensor := tensors.get(key)) is None:
            raise UserError(f"{model} has no tensor {key}")
        if tensor.shape != shape:
            raise UserError(
                f"{model}: {key} has shape {list(tensor.shape)}, but config.json says {list(shape)}"
            )
        if tensor.dtype not in _FLOATS:
            raise UserError(
                f"{model}: {key} is {tensor.dtype}; quantized weights are not supported"
            )
        unused.discard(key)
    if unused:
        _warn(f"{model}: config.json has no place for {len(unused)} tensors, such as {min(unused)}")


def _embedding_name(config: ModelConfig) -> str:
    return their_names(config, "embedding.weight")[0]


def _differ(embedding: Tensor | None, head: Tensor | None) -> bool:
    if embedding is None or head is None or embedding is head:
        return False
    return not (embedding.dtype in _FLOATS and head.dtype in _FLOATS and embedding.equal(head))


def _warn(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print_warning(message)
