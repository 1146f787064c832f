"""A tensor in a checkpoint's files, of which a rank reads and checks only what it asks for.

The whole is cut along `dim` into a shard for each tensor-parallel rank, block by block. A shard,
flattened, is cut again into a piece for each data-parallel copy that holds part of it.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tp_layers.recipes.errors import UserError

# A piece has a CRC-32 for each run of this many bytes, so that a slice can be checked by itself.
CHECKED_BYTES = 1 << 20
_DIGITS = 8


def checksums(data: Tensor) -> str:
    """Of a contiguous tensor on the CPU, in hexadecimal, end to end."""
    raw = data.view(-1).view(torch.uint8).numpy()
    starts = range(0, len(raw), CHECKED_BYTES)
    return "".join(f"{zlib.crc32(raw[i : i + CHECKED_BYTES].data):08x}" for i in starts)


class StoredTensor:
    def __init__(
        self, name: str, entry: dict[str, Any], folder: Path, open: Callable[[str], Tensor]
    ) -> None:
        """`entry` is the index's. `open` maps the named file's piece, and reads none of it."""
        self._name, self._folder, self._open = name, folder, open
        self._dim, self._blocks, self._shards = entry["dim"], entry["blocks"], entry["shards"]
        self._dtype = getattr(torch, entry["dtype"], None)
        if not self._fits_together():
            raise UserError(f"{folder} is damaged: the parts of {name} do not fit together")
        shape = list(self._shards[0]["shape"])
        shape[self._dim] = sum(shard["shape"][self._dim] for shard in self._shards)
        self.shape = torch.Size(shape)

    def whole(self) -> Tensor:
        return self.narrow(0, 0, self.shape[0])

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        box = [range(size) for size in self.shape]
        box[dim] = range(start, start + length)
        return self.read(box)

    def read(self, box: Sequence[range]) -> Tensor:
        """`box` has a range of indices for each dimension."""
        dim, wanted = self._dim, box[self._dim]
        out = torch.empty([len(indices) for indices in box], dtype=self._dtype)
        first = 0  # where the block at hand begins in the whole
        for block, shard in itertools.product(range(self._blocks), self._shards):
            size = shard["shape"][dim] // self._blocks
            start, stop = max(first, wanted.start), min(first + size, wanted.stop)
            if start < stop and out.numel():
                shift = block * size - first
                within = [*box[:dim], range(start + shift, stop + shift), *box[dim + 1 :]]
                columns = (slice(indices.start, indices.stop) for indices in within[1:])
                found = self._rows(shard, within[0])[:, *columns]
                out.narrow(dim, start - wanted.start, stop - start).copy_(found)
            first += size
        return out

    def _rows(self, shard: dict[str, Any], rows: range) -> Tensor:
        row = math.prod(shard["shape"][1:])
        parts = []
        for piece in shard["pieces"]:
            start = max(rows.start * row, piece["start"]) - piece["start"]
            stop = min(rows.stop * row, piece["stop"]) - piece["start"]
            if start < stop:
                parts.append(self._checked(piece, start, stop))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(-1, *shard["shape"][1:])

    def _checked(self, piece: dict[str, Any], start: int, stop: int) -> Tensor:
        data = self._open(piece["file"]).view(-1)
        is_sound = data.dtype == self._dtype and len(data) == piece["stop"] - piece["start"]
        if is_sound and "crc32" in piece:  # format 1 has none
            run = CHECKED_BYTES // data.itemsize
            first, end = start // run, math.ceil(stop / run)
            saved = piece["crc32"][first * _DIGITS : end * _DIGITS]
            is_sound = checksums(data[first * run : end * run]) == saved
        if not is_sound:
            raise UserError(
                f"{self._folder / piece['file']} is damaged, or is another checkpoint's: "
                f"{self._name} is not what was saved"
            )
        return data[start:stop]

    def _fits_together(self) -> bool:
        dim, outlines = self._dim, set()
        for shard in self._shards:
            shape, pieces = shard["shape"], shard["pieces"]
            if not 0 <= dim < len(shape) or self._blocks < 1 or shape[dim] % self._blocks:
                return False
            starts, stops = ([piece[end] for piece in pieces] for end in ("start", "stop"))
            if [*starts, math.prod(shape)] != [0, *stops]:
                return False
            outlines.add((*shape[:dim], *shape[dim + 1 :]))
        return len(outlines) == 1 and isinstance(self._dtype, torch.dtype)
