"""Writing a sharded checkpoint.

It is written under another name and renamed once every rank's file is on the disk, so one that has
its name is whole.
"""

import json
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tp_layers.recipes.checkpoint.shards import FORMAT, checksum_of
from tp_layers.recipes.checkpoint.stored_tensor import checksums
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.parallel import on_every_rank
from tp_layers.recipes.run_folder import INDEX, sync, write_atomically


class Part(NamedTuple):
    """What a rank holds of a tensor: elements from `start` on of a flattened shard.

    Shards join in the order of their numbers along `dim`, block by block.
    """

    data: Tensor
    shard: int = 0
    dim: int = 0
    blocks: int = 1
    shape: tuple[int, ...] = ()  # of the shard, if it is not that of `data`
    start: int = 0


def save_checkpoint(
    folder: Path, parts: dict[str, Part], state: dict[str, Any], tokenizer: Path
) -> None:
    """All ranks call this together, each with the parts that it alone writes.

    The `tokenizer` folder is copied in, so that a checkpoint is usable wherever it is moved.
    """
    partial = folder.with_name(f"{folder.name}.partial")
    file = partial / f"rank-{dist.get_rank():05d}.safetensors"

    def write_parts() -> tuple[str, int, dict[str, Any]]:
        partial.mkdir(parents=True, exist_ok=True)
        tensors = {name: part.data.detach().cpu().contiguous() for name, part in parts.items()}
        save_file(tensors, file)
        file.chmod(partial.stat().st_mode & 0o666)  # safetensors ignores the umask
        sync(file)
        held = {name: _describe(parts[name], data, file.name) for name, data in tensors.items()}
        return file.name, file.stat().st_size, held

    def write_index() -> None:
        index: dict[str, Any] = {"format": FORMAT, **state, "files": {}, "copies": {}}
        for name, size, _ in written:
            if not (partial / name).exists():
                raise OSError(f"rank 0 cannot see {name}: the hosts must share the run folder")
            index["files"][name] = size
        for source in filter(Path.is_file, sorted(tokenizer.iterdir())):
            sync(shutil.copyfile(source, partial / source.name))
            index["copies"][source.name] = zlib.crc32(source.read_bytes())
        index["tensors"] = _joined([held for _, _, held in written])
        write_atomically(partial / INDEX, json.dumps({**index, "crc32": checksum_of(index)}))
        sync(partial)
        partial.rename(folder)
        sync(folder.parent)

    written = _together(write_parts, partial)
    _together(write_index if dist.get_rank() == 0 else lambda: None, partial)


def _describe(part: Part, data: Tensor, file: str) -> dict[str, Any]:
    span = {"start": part.start, "stop": part.start + data.numel()}
    return {
        "joining": {"dim": part.dim, "blocks": part.blocks, "dtype": str(data.dtype).split(".")[1]},
        "shard": part.shard,
        "shape": list(part.shape or data.shape),
        "piece": {"file": file, **span, "crc32": checksums(data)},
    }


def _joined(by_rank: list[dict[str, Any]]) -> dict[str, Any]:
    """The index's entry for each tensor, from what each rank has said of its part."""
    parts = [(name, part) for held in by_rank for name, part in held.items()]
    tensors = {name: {**part["joining"], "shards": {}} for name, part in parts}
    for name, part in sorted(parts, key=lambda p: (p[1]["shard"], p[1]["piece"]["start"])):
        empty = {"shape": part["shape"], "pieces": []}
        tensors[name]["shards"].setdefault(part["shard"], empty)["pieces"].append(part["piece"])
    return {name: {**t, "shards": list(t["shards"].values())} for name, t in tensors.items()}


def _together(action: Callable[[], Any], partial: Path) -> list[Any]:
    """Every rank's result; or, if any could not write, the same error on all of them."""
    try:
        return on_every_rank(action, SafetensorError)
    except UserError as problem:
        shutil.rmtree(partial, ignore_errors=True)
        raise UserError(
            f"cannot write {partial}: {problem}. Earlier checkpoints are whole"
        ) from None
