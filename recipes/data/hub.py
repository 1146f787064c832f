"""The files of a Hugging Face model, from a folder or from the Hub."""

from pathlib import Path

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
