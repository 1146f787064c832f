"""A recipe: everything that decides a training run, as a TOML file with typed keys."""

import dataclasses
import math
import os
import re
import reprlib
import tomllib
import typing
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import tomli_w

from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.errors import UserError, did_you_mean, print_warning
from tp_layers.recipes.json_files import check_depth, check_format
from tp_layers.recipes.text_files import read_text

FORMAT = 1
PATHS = ("data", "tokenizer", "init_from")
_Config = TypeVar("_Config")


@dataclass(frozen=True)
class Recipe:
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    """The model's shape."""
    init_from: str = ""
    """A run, or a Hugging Face GPT-2, Llama, Mistral, Mixtral, Qwen2 or Qwen3, to start from."""

    data: str = ""
    """A file of text, records or conversations, a folder of them, or a .bin/.idx prefix.
    Default: Python's help texts."""
    field: str = "text"
    """The field or column that holds a record's text or messages."""
    tokenizer: str = ""
    """'bytes', or a Hugging Face tokenizer's name, folder or file.
    Default: init_from's, else bytes."""
    val_fraction: float = 0.1
    """The end of the corpus that is held out."""

    steps: int = 2000
    """Optimizer steps to train for."""
    context: int = 64
    """Tokens in a sequence; for an LSTM, the steps that gradients flow back through."""
    pack: bool = False
    """Put several documents or conversations in each sequence. None attends to another."""
    batch: int = 12
    """Sequences in a step, over all data-parallel ranks."""
    micro_batch: int = 0
    """Sequences that a rank takes at once, accumulating gradients. 0 means its whole share."""
    lr: float = 1e-3
    """The learning rate at its peak."""
    min_lr: float = 1e-4
    """Where the decay ends; never above lr."""
    warmup: int = 100
    """Steps in which the learning rate rises from 0."""
    decay: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warmup."""
    beta1: float = 0.9
    """Adam's decay for its mean of the gradients."""
    beta2: float = 0.99
    """Adam's decay for its mean of the squared gradients."""
    weight_decay: float = 0.1
    """AdamW's, on matrices only."""
    clip: float = 1.0
    """The largest gradient norm; 0 means no clipping."""
    balance_loss: float = 0.01
    """The weight of the loss that spreads the tokens over a model's experts."""
    seed: int = 1337
    """Decides the initial weights, the order of the data, and dropout."""

    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    """auto takes CUDA or Ascend if there is one, else the CPU."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Of weights and activations. The optimizer keeps fp32 copies."""
    tp: int = 1
    """Tensor-parallel ranks."""
    pp: int = 1
    """Pipeline stages."""
    ep: int = 1
    """Ranks that share out a layer's experts. They are among the tp × dp ranks of a stage."""
    dp: int = 0
    """Data-parallel copies. 0 means as many as torchrun's ranks allow, else as few as ep does."""
    distributed_optimizer: bool = False
    """Split Adam's state and the fp32 weights over the data-parallel copies, if there are any."""
    sequence_parallel: bool = True
    """Split the sequence over the tensor-parallel ranks between their matmuls."""
    recompute: Literal["none", "selective", "full"] = "none"
    """Which of a transformer's activations backward computes again."""
    use_coc: bool = True
    """Fuse the collectives. Off: stock Megatron layers, or for an LSTM the reference backend."""
    coc_backend: str = ""
    """Force a backend, such as pipeline; `tp-layers verify` lists them. Default: automatic."""
    coc_parallel_num: int = 0
    """Chunks for each rank's rows. 0 means automatic."""
    coc_compress: Literal["off", "int8"] = "off"
    """int8 rounds what tensor-parallel ranks send each other to 8 bits, for slow links."""

    eval_every: int = 250
    """Steps between evaluations. 0 means only at the last step."""
    eval_batches: int = 20
    """Batches of an evaluation before the last step, which reads 10 times as many."""
    save_every: int = 500
    """Steps between checkpoints. 0 means only at the last step."""
    keep: int = 2
    """Checkpoints to keep."""
    sample_tokens: int = 200
    """Tokens to generate at the end."""
    tensorboard: bool = False
    """Also write the metrics as TensorBoard events."""


_AT_LEAST_ONE = {
    "steps",
    "context",
    "batch",
    "tp",
    "pp",
    "ep",
    "keep",
    "eval_batches",
    "layers",
    "width",
    "heads",
}
_BELOW_ONE = {"val_fraction", "beta1", "beta2", "dropout"}
_LARGEST = 2**63  # TOML's and torch's limit for an integer


def presets() -> list[str]:
    files = resources.files("tp_layers.recipes.presets").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def load_recipe(name: str) -> Recipe:
    """A preset, or a TOML file. Paths in a file are tried from its own folder first."""
    if name in presets():
        path = Path(str(resources.files("tp_layers.recipes.presets") / f"{name}.toml"))
    elif not os.path.isfile(path := Path(os.path.expanduser(name))):
        raise UserError(
            f"{name} is neither a file nor a preset ({', '.join(presets())})"
            + did_you_mean(name, presets())
        )
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(
            r"at line (\d+)", str(error)
        )  # repr shows a no-break space for what it is
        quoted = f": {text.split(chr(10))[int(found[1]) - 1][:80]!r}" if found else ""
        raise UserError(f"{path}: {error}{quoted}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    except ValueError:
        raise UserError(f"{path} holds a number that is too long") from None
    if not table:
        print_warning(f"{path} is empty, so every key has its default")
    check_depth(table, path)
    check_format(table.pop("format", FORMAT), (FORMAT,), path)
    try:
        recipe = from_table(Recipe, table)
    except BadKey as error:
        key, problem = error.args
        match = re.search(rf"^[ \t\[\"']*(model\.)?{re.escape(key)}\b", text, re.MULTILINE)
        line = f", line {text.count(chr(10), 0, match.start()) + 1}" if match else ""
        raise UserError(f"{path}{line}: {problem}") from None
    return recipe if name in presets() else with_absolute_paths(recipe, path.parent)


def with_absolute_paths(recipe: Recipe, base: Path) -> Recipe:
    def resolved(name: str) -> str:
        path = base / (name := os.path.expanduser(name))
        exists = os.path.exists(path) or os.path.exists(f"{path}.idx")
        is_local = exists and name not in ("", "bytes") and not path.is_fifo()  # /dev/fd/N
        return str(path.resolve()) if is_local else name

    paths: dict[str, Any] = {key: resolved(getattr(recipe, key)) for key in PATHS}
    return dataclasses.replace(recipe, **paths)


class BadKey(ValueError):
    """Holds the key, and what is wrong with it."""


def from_table(kind: type[_Config], table: dict[str, Any], prefix: str = "") -> _Config:
    types, values = typing.get_type_hints(kind), {}
    for key, value in table.items():
        if (expected := types.get(key)) is None:
            known = [
                *typing.get_type_hints(Recipe),
                *(f"model.{k}" for k in typing.get_type_hints(ModelConfig)),
            ]
            hint = did_you_mean(key, types) or did_you_mean(key, known)
            raise BadKey(key, f"unknown key {prefix + key!r}{hint}")
        if expected is ModelConfig and isinstance(value, dict):
            value = from_table(ModelConfig, value, "model.")
        elif type(value) is int and abs(value) >= _LARGEST:
            raise BadKey(key, f"{prefix}{key} is too large")
        elif isinstance(value, str) and "\0" in value:
            raise BadKey(key, f"{prefix}{key} holds a null character")
        try:
            values[key] = value if type(value) is ModelConfig else msgspec.convert(value, expected)
        except msgspec.ValidationError:
            choices = typing.get_args(expected)
            wanted = f"one of {', '.join(choices)}" if choices else f"of type {expected.__name__}"
            wanted = "a table" if expected is ModelConfig else wanted
            raise BadKey(
                key, f"{prefix}{key} must be {wanted}, got {reprlib.repr(value)}"
            ) from None
    return kind(**values)


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps({"format": FORMAT, **dataclasses.asdict(recipe)})


def check_values(config: Recipe | ModelConfig, prefix: str = "") -> None:
    for key, value in vars(config).items():
        if isinstance(value, ModelConfig):
            check_values(value, "model.")
        elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise UserError(f"{key} is not valid UTF-8, which recipe.toml needs: {value!r}")
        elif type(value) in (int, float):
            least, limit = int(key in _AT_LEAST_ONE), 1 if key in _BELOW_ONE else math.inf
            if not least <= value < limit:
                bounds = f"at least {least}" + (" and below 1" if limit == 1 else "")
                raise UserError(f"{prefix}{key} must be {bounds}, got {value}")
            if type(value) is int and value >= _LARGEST:
                raise UserError(f"{prefix}{key} is too large")


def data_parallel_size(recipe: Recipe, ranks: int | None) -> int:
    """Checks the layout. `ranks` is the size of the job that this process is already part of."""
    stages = recipe.tp * recipe.pp
    dp = recipe.dp or (
        max(1, ranks // stages) if ranks else recipe.ep // math.gcd(recipe.ep, recipe.tp)
    )
    if ranks is not None and ranks != stages * dp:
        raise UserError(
            f"the job has {ranks} ranks, but tp × pp × dp is {recipe.tp} × {recipe.pp} × {dp}"
        )
    if problem := recipe.model.why_impossible(recipe.tp, recipe.pp, recipe.ep):
        raise UserError(problem)
    if recipe.model.rope_scaling:
        from tp_layers.models.lm import rotary  # and so torch, which --help does without

        if problem := rotary.why_invalid(recipe.model):
            raise UserError(problem)
    if recipe.tp * dp % recipe.ep:
        raise UserError(f"tp × dp ({recipe.tp} × {dp}) must divide by ep ({recipe.ep})")
    if recipe.model.experts and recipe.tp > 1 and not recipe.sequence_parallel:
        raise UserError("experts train with sequence parallelism, or with tp = 1")
    if recipe.ep > 1 and recipe.dtype == "fp16":  # each would have a loss scale of its own
        raise UserError("with ep, Megatron has two optimizers, which fp16 cannot use: take bf16")
    if recipe.batch % (dp * (recipe.micro_batch or 1)):
        raise UserError(
            f"batch ({recipe.batch}) must divide by dp × micro_batch "
            f"({dp} × {recipe.micro_batch or 1})"
        )
    if recipe.sequence_parallel and recipe.context % recipe.tp:
        raise UserError(
            f"context ({recipe.context}) must divide by tp ({recipe.tp}), "
            "or use --no-sequence-parallel"
        )
    if recipe.model.kind != "lstm" and recipe.context > recipe.model.positions:
        raise UserError(
            f"context ({recipe.context}) exceeds the model's {recipe.model.positions} positions"
        )
    if recipe.model.kind == "lstm" and recipe.pack:
        raise UserError("--pack is for transformers: an LSTM's state would cross the documents")
    if recipe.model.kind == "lstm" and recipe.recompute != "none":
        raise UserError("recompute is for transformers; shorten an LSTM's context instead")
    return dp
