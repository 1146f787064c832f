"""The files of a Hugging Face model, from a folder or from the Hub."""

import json
from pathlib import Path
from typing import Any

from tp_layers.recipes.data.text_files import read_text
from tp_layers.recipes.errors import UserError


def find_file(model: str, name: str) -> Path | None:
    """None if the model exists but lacks that file."""
    if Path(model).is_dir():
        return path if (path := Path(model) / name).is_file() else None
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except Exception as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        known = (
            isinstance(huggingface_hub.try_to_load_from_cache(model, "config.json"), str)
            if offline
            else False
        )
        if isinstance(error, errors.EntryNotFoundError) and (known or not offline):
            return None
        cause = str(error).strip().splitlines()[0]
        raise UserError(
            f"{model} is not a folder, and the Hugging Face Hub says: {cause}"
        ) from None


def read_json(path: Path, format: int | None = None) -> dict[str, Any]:
    """`format` is the version that one of our own files must have."""
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    if format is not None and value.get("format") != format:
        raise UserError(f"{path} has format {value.get('format')}; this tp-layers reads {format}")
    return value
