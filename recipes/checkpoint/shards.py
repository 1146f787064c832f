"""Reading a sharded checkpoint: a safetensors file for each rank, and a JSON index.

Neither format can hold code. The index says how each tensor's pieces join. From format 2 on it also
has checksums: of the pieces, of the tokenizer's files, and of itself.
"""

import contextlib
import functools
import json
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from tp_layers.models.lm.config import ModelConfig
from tp_layers.recipes.checkpoint.index_schemas import SCHEMAS
from tp_layers.recipes.checkpoint.pruning import hold
from tp_layers.recipes.checkpoint.stored_tensor import StoredTensor
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.json_files import check_types, read_json
from tp_layers.recipes.recipe import BadKey, check_values, from_table
from tp_layers.recipes.run_folder import INDEX, RunFolder

FORMAT = 2


class Checkpoint:
    """While this object or a pickled copy of it lives, training does not prune its folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        try:
            weakref.finalize(self, os.close, hold(folder))
            os.stat(folder / INDEX)  # it may have gone while we waited for the lock
        except (FileNotFoundError, NotADirectoryError):
            if folder.is_symlink() and not folder.exists():
                raise UserError(f"{folder} links to {folder.readlink()}, which is gone") from None
            raise UserError(f"{folder / INDEX} is missing") from None
        self.index = _read_index(folder / INDEX)
        try:
            self.model = from_table(ModelConfig, self.index["model"], "model.")
            check_values(self.model, "model.")
        except (BadKey, UserError) as error:
            raise UserError(f"{folder / INDEX}: {error.args[-1]}") from None
        self._check_files()

    @classmethod
    def latest(cls, run: RunFolder) -> "Checkpoint | None":
        while found := run.checkpoints():
            try:
                return cls(found[-1])
            except UserError:
                if os.path.lexists(found[-1]):  # else it was pruned just now, for a newer one
                    raise
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.folder,)

    def __contains__(self, name: str) -> bool:
        return name in self.index["tensors"]

    def names(self, prefix: str) -> list[str]:
        return [n.removeprefix(prefix) for n in self.index["tensors"] if n.startswith(prefix)]

    def read(self, name: str) -> Tensor:
        """The whole tensor."""
        return self.stored(name).whole()

    def stored(self, name: str) -> StoredTensor:
        """Reads nothing until it is asked for a slice."""
        if name not in self:
            raise UserError(f"{self.folder} has no tensor {name}")
        entry, piece_in = self.index["tensors"][name], functools.partial(self._piece, name)
        if self.index["format"] == 1:  # each file has a whole shard, and only it knows the shape
            shards, dtype = [], ""
            for file in entry["files"]:
                data = piece_in(file)
                piece = {"file": file, "start": 0, "stop": data.numel()}
                shards.append({"shape": list(data.shape), "pieces": [piece]})
                dtype = str(data.dtype).removeprefix("torch.")
            entry = {**entry, "dtype": dtype, "shards": shards}
        return StoredTensor(name, entry, self.folder, piece_in)

    def _piece(self, name: str, file: str) -> Tensor:
        path = self.folder / Path(file).name
        try:
            if file not in self._files:
                self._files[file] = safe_open(path, "pt")
            return self._files[file].get_tensor(name)  # a view of the mapped file
        except FileNotFoundError:
            raise UserError(f"the shard {path} is missing") from None
        except SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None

    def _check_files(self) -> None:
        for name, size in self.index["files"].items():
            file = self.folder / Path(name).name
            if not file.is_file():
                raise UserError(f"the shard {file} is missing")
            if (found := file.stat().st_size) != size:
                cause = "truncated" if found < size else "too long"
                raise UserError(f"the shard {file} is {cause}: {found} bytes, not {size}")
        for name, saved in self.index["copies"].items() if self.index["format"] > 1 else ():
            if not (file := self.folder / Path(name).name).is_file():
                raise UserError(f"{file} is missing")
            if zlib.crc32(file.read_bytes()) != saved:
                raise UserError(f"{file} is damaged: it is not what was saved")


@contextlib.contextmanager
def suggesting_an_older_checkpoint(run: RunFolder) -> Iterator[None]:
    """For errors in reading the latest. Going back loses steps, so the user decides."""
    try:
        yield
    except UserError as error:
        if len(found := run.checkpoints()) < 2:
            raise
        raise UserError(f"{error}; move {found[-1]} away to resume from {found[-2].name}") from None


def checksum_of(index: dict[str, Any]) -> int:
    """Of what it says, however it is laid out."""
    content = {key: value for key, value in index.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _read_index(path: Path) -> dict[str, Any]:
    index = read_json(path, *SCHEMAS)
    if index["format"] > 1 and index.get("crc32") != checksum_of(index):
        raise UserError(f"{path} is damaged: it is not what was saved")
    check_types(index, SCHEMAS[index["format"]], path)
    if not 0 <= index["updates"] <= index["step"]:
        raise UserError(f"{path} is damaged: {index['updates']} updates in {index['step']} steps")
    return index
