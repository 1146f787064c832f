"""Reading JSON files that nobody has vouched for."""

import json
import reprlib
from pathlib import Path
from typing import Any

import msgspec

from tp_layers.recipes.errors import UserError
from tp_layers.recipes.text_files import read_text

_DEEPEST = 100  # far above any real file, and far below what would overflow its next reader


def read_json(path: Path, *formats: int) -> dict[str, Any]:
    """`formats` are the versions that one of our own files may have."""
    text = read_text(path)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply") from None
    except ValueError:
        raise UserError(f"{path} holds a number that is too long") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object")
    check_depth(value, path)
    if formats:
        check_format(value.get("format"), formats, path)
    return value


def check_depth(value: object, path: Path) -> None:
    level: list[Any] = [value]
    for _ in range(_DEEPEST):
        nested = (v.values() if isinstance(v, dict) else v for v in level)
        level = [v for values in nested for v in values if isinstance(v, dict | list)]
    if level:
        raise UserError(f"{path} is nested too deeply")


def check_format(found: object, formats: tuple[int, ...], path: Path) -> None:
    if type(found) is not int:
        raise UserError(f"{path}: format must be a whole number, got {reprlib.repr(found)}")
    if found not in formats:
        known = " and ".join(map(str, formats))
        raise UserError(f"{path} has format {found}; this tp-layers reads {known}")


def check_types(value: Any, kind: Any, path: Path) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from None
