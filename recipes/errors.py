"""Errors as the command line shows them."""

import difflib
import sys
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. Shown as one line, without a traceback."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def print_error(message: str) -> None:
    print(f"tp-layers: error: {message}", file=sys.stderr, flush=True)


def print_warning(message: str) -> None:
    print(f"tp-layers: warning: {message}", file=sys.stderr, flush=True)
