"""The files of a Hugging Face model, from a folder or from the Hub."""

from pathlib import Path

from tp_layers.recipes.errors import UserError


def find_file(model: str, name: str) -> Path | None:
    """None if the model exists but lacks that file."""
    if Path(model).is_dir():
        return path if (path := Path(model) / name).is_file() else None
    from transformers.utils import cached_file

    try:
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"{model} is not a folder, and the Hugging Face Hub says: {cause}"
        ) from None
    return None if found is None else Path(found)
