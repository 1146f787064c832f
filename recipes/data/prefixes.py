"""The names of a prepared corpus's files, and who may write them."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import RunFolder, sync

DESCRIPTION = ".tp-layers.json"  # says what made the pair; Megatron's own tools write none
MASK = ".mask"  # of conversations: int64 [turns, 2], where each run of labels starts and stops
# In the order of writing. The description marks the files as ours, and the index as whole.
_SUFFIXES = (DESCRIPTION, MASK, ".bin", ".idx")


def files_of_prefix(prefix: str) -> list[Path]:
    return [Path(prefix + suffix) for suffix in _SUFFIXES]


def indexed_prefix(data: str) -> str | None:
    """The prefix, if `data` names a .bin/.idx pair in any of the three ways."""
    data = os.path.expanduser(data)
    prefix = data.removesuffix(".bin").removesuffix(".idx")
    if not data or (prefix == data and os.path.exists(data)):
        return None
    return prefix if os.path.exists(f"{prefix}.idx") or os.path.exists(f"{prefix}.bin") else None


def tokens_of_run(run: RunFolder, data: str) -> str:
    """The prefix of the run's own tokens, or of the pair that it reads in place."""
    return indexed_prefix(run.tokens) or indexed_prefix(data) or data


@contextlib.contextmanager
def locked_draft(prefix: str) -> Iterator[str]:
    """Keeps other writers off `prefix`, and gives a prefix in a scratch folder beside it."""
    folder, name = os.path.split(prefix)
    scratch = Path(folder, f".{name}.tp-layers-partial")
    scratch.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(Path(folder, f".{name}.tp-layers-lock")).acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"another job is preparing {prefix}: pass another --out") from None
    with lock:
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed job left
        scratch.mkdir()
        try:
            yield str(scratch / "tokens")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def publish(draft: str, prefix: str) -> None:
    """A kill at any point leaves either no index, or a whole corpus."""
    Path(f"{prefix}.idx").unlink(missing_ok=True)
    for new, path in zip(files_of_prefix(draft), files_of_prefix(prefix), strict=True):
        if new.exists():
            sync(new)
            new.replace(path)
        else:
            path.unlink(missing_ok=True)
    sync(path.parent)
