"""A tokenizer's files. `transformers` resolves a model's into a tokenizer.json that says it all."""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from tp_layers.recipes.data.hub import find_file
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.json_files import read_json
from tp_layers.recipes.run_folder import RunFolder
from tp_layers.recipes.text_files import read_text

Settings = dict[str, Any]  # a tokenizer_config.json, with the chat template in it
# The hash of tokenizer.json's own vocabulary, where the files beside it add tokens.
FILE_VOCABULARY = "tp_layers_file_vocabulary"
_MAIN, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_BESIDE = (_SETTINGS, _TEMPLATE, "special_tokens_map.json", "added_tokens.json")
_OLDER = ("vocab.json", "tokenizer.model", "vocab.txt", "spiece.model")
# Takes tokenizer.json as it is, in transformers 4 and 5. A model's own class would rebuild it.
_PLAIN_CLASS = "PreTrainedTokenizerFast"


def vocabulary_hash(inner: Any) -> str:
    return hashlib.sha256(json.dumps(inner.get_vocab(), sort_keys=True).encode()).hexdigest()


def read_tokenizer(name: str) -> tuple[Any, Settings]:
    """A tokenizers.Tokenizer and its settings, from a name on the Hub, a folder or a file."""
    path = Path(name := os.path.expanduser(name))
    main = path if path.is_file() else find_file(name, _MAIN)
    if main is None:
        if not any(find_file(name, older) for older in _OLDER):
            raise UserError(f"{name} has no tokenizer.json; name a tokenizer with --tokenizer")
        return _resolved(name, name, None)
    inner = _parse(main)
    if not path.exists():  # on the Hub
        return _resolved(name, name, inner)
    beside = [file for other in _BESIDE if (file := main.with_name(other)).is_file()]
    if _is_stored(main.parent) or not (beside or (path / "config.json").is_file()):
        return inner, _read_settings(main.parent)
    if main.name == _MAIN:
        return _resolved(str(main.parent), name, inner)
    with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:  # where it has the usual name
        for file in (main, *beside):
            shutil.copyfile(file, Path(folder, _MAIN if file == main else file.name))
        return _resolved(folder, name, inner)


def write_tokenizer(inner: Any, settings: Settings, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"tokenizer_class": _PLAIN_CLASS, **settings}
    if isinstance(settings.get("chat_template"), str):  # several stay a list in the settings
        (folder / _TEMPLATE).write_bytes(settings.pop("chat_template").encode())
    else:
        (folder / _TEMPLATE).unlink(missing_ok=True)  # an earlier tokenizer's
    (folder / _MAIN).write_text(inner.to_str(), "utf-8")
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2))


def _is_stored(folder: Path) -> bool:
    """A run's copy opens just as it was written, whatever `transformers` would make of it now."""
    run = RunFolder((folder := folder.resolve()).parent)
    return (folder / "checkpoint.json").is_file() or (folder == run.tokenizer and run.is_run())


def _parse(file: Path) -> Any:
    text = read_text(file)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # it raises no narrower type
        raise UserError(f"{file} is not a tokenizer: {error}") from None


def _read_settings(folder: Path) -> Settings:
    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).is_file() else {}
    if (folder / _TEMPLATE).is_file():
        settings["chat_template"] = read_text(folder / _TEMPLATE)
    return settings


def _resolved(source: str, name: str, in_file: Any) -> tuple[Any, Settings]:
    """As `transformers` loads `source`, whose tokenizer.json alone gives `in_file`."""
    import transformers

    loader: Any = transformers.AutoTokenizer
    if (path := Path(source)).is_dir():
        has_class = "tokenizer_class" in _read_settings(path) or (path / "config.json").is_file()
        loader = loader if has_class else transformers.PreTrainedTokenizerFast
    try:
        theirs = loader.from_pretrained(source, trust_remote_code=False)
        with tempfile.TemporaryDirectory(prefix="tp-layers-") as folder:
            theirs.save_pretrained(folder, save_jinja_files=False)
            settings = _read_settings(Path(folder))
    except Exception as error:  # a wrong type in any of the files may raise anything
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"transformers cannot load the tokenizer {name}: {type(error).__name__}: {cause}"
        ) from None
    if (inner := getattr(theirs, "backend_tokenizer", None)) is None:
        raise UserError(f"{name} needs {type(theirs).__name__}, which has no tokenizer.json form")
    for key in ("auto_map", "is_local", "local_files_only"):
        settings.pop(key, None)
    settings["tokenizer_class"] = _PLAIN_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):  # which transformers 4 would refuse
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if in_file and in_file.get_vocab() != inner.get_vocab():
        settings[FILE_VOCABULARY] = vocabulary_hash(in_file)
    return inner, settings
