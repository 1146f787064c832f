"""A file's bytes, decompressed if their start says so, whatever the file's name."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tp_layers.recipes.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Advance = Callable[[int], object]  # hears how many more bytes of the file have been read
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")


def _open_zstd(file: Any) -> Any:
    """Also what `zstd --long=31` wrote, as large dumps often are."""
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


# name: (how its data starts, what opens it)
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)


class _WatchedFile(io.FileIO):
    advance: Advance

    def readinto(self, buffer: Any) -> int | None:
        self.advance((count := super().readinto(buffer)) or 0)
        return count


@contextlib.contextmanager
def open_bytes(path: Path, advance: Advance = int) -> Iterator[io.BufferedReader]:
    """A failure to read or decompress, anywhere in the block, becomes a UserError."""
    name = None
    try:
        with _WatchedFile(path) as file:
            file.advance = advance
            raw: io.BufferedReader = io.BufferedReader(file, 1 << 16)
            head = raw.peek(16)
            name = next((n for n, (at, _) in _COMPRESSIONS.items() if re.match(at, head)), None)
            if name is None:
                yield raw
                return
            with io.BufferedReader(_COMPRESSIONS[name][1](raw), 1 << 16) as stream:
                yield stream
                # bz2 and lzma take a damaged later stream for the end of the data.
                if not stream.peek(1) and raw.read(1 << 16).strip(b"\0"):
                    raise EOFError("it ends before the file does")
    except _DAMAGE as error:
        if name is None or getattr(error, "errno", None):
            raise UserError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
        raise UserError(f"{path}: the {name} data is damaged ({error})") from None
