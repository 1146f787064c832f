"""Megatron's .idx, in blocks. Its own writer holds a Python number for each sequence.

header, int32 lengths [sequences], int64 offsets in bytes [sequences], int64 starts [documents + 1]
"""

import shutil
import struct
from collections.abc import Iterable, Iterator

import numpy as np
from megatron.core.datasets.indexed_dataset import DType

_HEADER = struct.Struct("<9sQBQQ")  # a mark, the version, the tokens' type, and the two counts
_BLOCK = 1 << 16  # sequences


def write_pair(prefix: str, sequences: Iterable[tuple[np.ndarray, bool]], dtype: type) -> int:
    """Each sequence says whether it ends a document. Returns the number of tokens."""
    tokens = 0
    count = 0
    documents = 0
    with (
        open(f"{prefix}.bin", "wb") as data,
        open(f"{prefix}.idx", "wb") as index,
        open(f"{prefix}.offsets", "w+b") as offsets,
        open(f"{prefix}.starts", "w+b") as starts,
    ):
        index.seek(_HEADER.size)
        starts.write(struct.pack("<q", 0))
        for count, (ids, ends_document) in enumerate(sequences, 1):
            index.write(struct.pack("<i", len(ids)))
            offsets.write(struct.pack("<q", tokens * np.dtype(dtype).itemsize))
            data.write(ids.astype(dtype).tobytes())
            tokens += len(ids)
            if ends_document:
                starts.write(struct.pack("<q", count))
                documents += 1
        for part in (offsets, starts):
            part.seek(0)
            shutil.copyfileobj(part, index)
        index.seek(0)
        index.write(
            _HEADER.pack(b"MMIDIDX\0\0", 1, DType.code_from_dtype(dtype), count, documents + 1)
        )
    return tokens


def dtype_of(prefix: str) -> np.dtype:
    with open(f"{prefix}.idx", "rb") as index:
        return np.dtype(DType.dtype_from_code(_HEADER.unpack(index.read(_HEADER.size))[2]))


def read_bounds(prefix: str) -> Iterator[np.ndarray]:
    """Blocks of [sequences, 2]: where each starts and stops among the tokens."""
    with open(f"{prefix}.idx", "rb") as index:
        count = _HEADER.unpack(index.read(_HEADER.size))[3]
        end = 0
        for first in range(0, count, _BLOCK):
            lengths = np.frombuffer(index.read(4 * min(_BLOCK, count - first)), "<i4")
            stops = end + lengths.cumsum(dtype=np.int64)
            end = stops[-1]
            yield np.stack([stops - lengths, stops], 1)
