"""Reading JSON files that nobody has vouched for."""

import json
import reprlib
from pathlib import Path
from typing import Any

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


def check_types(value: Any, schema: Any, path: Path, place: str = "") -> None:
    """`schema` is a type, a tuple of types, `[item]`, `{str: value}`, or `{"key": value, ...}`."""
    kinds = schema if isinstance(schema, tuple) else (schema,)
    kinds = tuple(kind if isinstance(kind, type) else type(kind) for kind in kinds)
    if type(value) not in kinds:
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise UserError(f"{path}: {place} must be of type {wanted}, got {reprlib.repr(value)}")
    if isinstance(schema, list):
        for number, item in enumerate(value):
            check_types(item, schema[0], path, f"{place}[{number}]")
    elif isinstance(schema, dict):
        for key in value if str in schema else schema:
            inner = f"{place}.{key}" if place else key
            if key not in value:
                raise UserError(f"{path} has no {inner!r}")
            check_types(value[key], schema.get(str) or schema[key], path, inner)
