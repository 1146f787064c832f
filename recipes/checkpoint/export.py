"""`tp-layers export`: a run as a folder that `transformers`, or for an LSTM plain torch, loads."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig
from tp_layers.models.lm.huggingface_config import config_to
from tp_layers.models.lm.huggingface_weights import weights_to
from tp_layers.models.lm.weights import without_padding
from tp_layers.recipes.checkpoint.origin import Origin
from tp_layers.recipes.checkpoint.saved_model import open_model
from tp_layers.recipes.commands import Export
from tp_layers.recipes.data.tokenizer import Tokenizer, load_tokenizer
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import sync

_SHARD_BYTES = 5 << 30
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_CONFIG = "config.json"
_STAGING = ".export.partial"


def export(command: Export) -> int:
    saved = open_model(command.model)
    if (checkpoint := saved.checkpoint) is None:
        raise UserError(f"{command.model} is a Hugging Face model already")
    out = Path(command.out or Path(saved.run.path if saved.run else command.model, "export"))
    config, names = saved.config, checkpoint.names("weight/")
    tokenizer = load_tokenizer(saved.tokenizer)
    dtype = _DTYPES.get(command.dtype, saved.origin.dtype)

    def read(name: str) -> Tensor:
        whole = checkpoint.read(f"weight/{name}")
        whole = without_padding(config, name, whole)
        rounded = whole.to(getattr(torch, dtype))
        if not rounded.isfinite().all():
            raise UserError(f"{name} is not finite in {dtype}; try --dtype fp32")
        return rounded

    with _staged(out) as folder:
        if config.kind == "lstm":
            _write_lstm(config, names, read, folder)
        else:
            _write_configs(config, saved.origin, tokenizer, dtype, folder)
            _write_weights(weights_to(config, names, read), folder)
        tokenizer.save(folder)
    print(f"exported step {checkpoint.index['step']} to {out}, in {dtype}")
    return 0


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder whose files move to `out` once all are whole, so a failure never blocks a retry.

    It lies inside `out`, which may be a mount point or the working directory.
    """

    def check_empty() -> None:
        if out.exists() and any(path.name != _STAGING for path in out.iterdir()):
            raise UserError(f"{out} is not empty: pass another --out")

    check_empty()
    files, moved = out / _STAGING / "files", []
    files.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(files.with_name("lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"another export is writing to {out}") from None
    try:
        check_empty()  # another may have finished meanwhile
        shutil.rmtree(files, ignore_errors=True)  # those of one that was killed
        files.mkdir()
        yield files
        written = sorted(files.iterdir(), key=lambda file: file.name == _CONFIG)
        for file in written:
            shutil.copymode(files / _CONFIG, file)  # safetensors ignores the umask
            sync(file)
        for file in written:  # the config last, since it makes the folder a model
            moved.append(file.rename(out / file.name))
        moved.clear()
        sync(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {out}: {error}") from None
    finally:
        for file in moved:
            file.unlink()
        shutil.rmtree(files, ignore_errors=True)
        lock.release()
        shutil.rmtree(files.parent, ignore_errors=True)


def _write_configs(
    config: ModelConfig, origin: Origin, tokenizer: Tokenizer, dtype: str, folder: Path
) -> None:
    try:
        shape = config_to(config, origin.model_type)
    except ValueError as error:
        raise UserError(f"cannot export it: {error}") from None
    starts = (token for token in (tokenizer.bos, *tokenizer.start) if token is not None)
    ids = {"bos_token_id": next(starts, tokenizer.end), "eos_token_id": tokenizer.end}
    ids |= origin.token_ids
    _write_json(shape | ids | {"torch_dtype": dtype}, folder / _CONFIG)
    generation = {"pad_token_id": tokenizer.pad} | ids | origin.generation
    given = {key: value for key, value in generation.items() if value is not None}
    _write_json(given, folder / "generation_config.json")


def _write_lstm(
    config: ModelConfig, names: list[str], read: Callable[[str], Tensor], folder: Path
) -> None:
    lstm = {name.removeprefix("lstm."): read(name) for name in names if name.startswith("lstm.")}
    save_file(lstm, folder / "lstm.safetensors")
    _write_weights(((name, read(name)) for name in names), folder)
    description = {
        "model_type": "lstm",
        "format": 1,
        "vocab_size": config.vocab_size,
        "input_size": config.width,
        "hidden_size": config.width,
        "num_layers": config.layers,
    }
    _write_json(description, folder / _CONFIG)


def _write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """One file if it is small, else shards with an index, holding one shard in memory at a time."""
    held: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    total = 0

    def write(name: str) -> None:
        save_file(held, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(held, name))
        held.clear()

    def next_shard() -> str:
        return f"model-{len(set(files.values())) + 1:05d}.safetensors"

    for key, tensor in tensors:
        if held and sum(t.nbytes for t in held.values()) + tensor.nbytes > _SHARD_BYTES:
            write(next_shard())
        held[key] = tensor
        total += tensor.nbytes
    if not files:
        write("model.safetensors")
        return
    write(next_shard())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    _write_json(index, folder / "model.safetensors.index.json")


def _write_json(value: dict[str, Any], file: Path) -> None:
    file.write_text(json.dumps(value, indent=2) + "\n")
