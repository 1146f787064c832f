"""Text as people save it: compressed or not, in UTF-8, -16 or -32, with any line ending."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import Advance, open_bytes

_BLOCK = 1 << 16
_INVALID = "\udcff"  # no valid text decodes to a lone surrogate
_NOT_TEXT = re.compile(f"[{_INVALID}\0]")

codecs.register_error("tp-layers", lambda error: (_INVALID, error.end))


def read_blocks(path: Path, advance: Advance = int) -> Iterator[str]:
    """The text in pieces, with \\n for every line ending."""
    line = 1
    with open_bytes(path, advance) as stream:
        encoding = json.detect_encoding(stream.peek(4)[:4])  # by its mark, or its zero bytes
        text = io.TextIOWrapper(stream, encoding, errors="tp-layers")
        while block := text.read(_BLOCK):
            if bad := _NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                name = encoding.removesuffix("-sig").upper()
                cause = f"not valid {name}; save the file as UTF-8"
                if bad[0] == "\0":
                    cause = "a NUL byte, so this is not text, or the file is damaged"
                raise UserError(f"{path}, line {line}: {cause}")
            line += block.count("\n")
            yield block


def read_text(path: Path) -> str:
    return "".join(read_blocks(path))


def preview(head: bytes) -> str:
    """The first bytes of a file as text, whether they are valid or not."""
    return io.TextIOWrapper(io.BytesIO(head), json.detect_encoding(head), errors="replace").read()
