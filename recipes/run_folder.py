"""Where a run keeps what."""

import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

INDEX = "checkpoint.json"
_MARK = "# Resolved by tp-layers train, which --resume reads back."
_CORPUS = (".bin", ".idx", ".mask", ".tp-layers.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.toml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def tokens(self) -> str:
        """The prefix of the corpus, if the run tokenized it itself."""
        return str(self.path / "tokens")

    @property
    def plot(self) -> Path:
        return self.path / "loss.png"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def all_checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.all_checkpoints / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        return sorted(self._named(r"step-\d+"), key=lambda path: int(path.name[5:]))

    def leftovers(self) -> list[Path]:
        """Checkpoints that a kill caught while they were being written or removed."""
        return self._named(r"step-\d+\.(partial|removed)")

    def save_recipe(self, toml: str) -> None:
        write_atomically(self.recipe, f"{_MARK}\n{toml}")

    def is_run(self) -> bool:
        if not self.recipe.is_file():
            return False
        with self.recipe.open("rb") as file:
            is_marked = _MARK.encode() in file.read(1024)
        # A tool that rewrites the recipe may drop its comment.
        return is_marked or any((path / INDEX).is_file() for path in self.checkpoints())

    def has_begun(self) -> bool:
        return self.metrics.exists() or bool(self.checkpoints())

    def files_of_others(self) -> list[Path]:
        """What a new run would overwrite or mix with its own, though no run has written it."""
        names = [] if self.is_run() and self.has_begun() else [self.plot, self.tensorboard]
        if not self.is_run():
            names += [self.recipe, self.metrics, self.tokenizer]
            names += [Path(self.tokens + suffix) for suffix in _CORPUS]
            names += [*self.checkpoints(), *self.leftovers()]
            names += [Path(f"{name}.partial") for name in names]
        return [p for p in names if os.path.lexists(p) and (not p.is_dir() or any(p.iterdir()))]

    def set_aside(self) -> Path:
        """Keeps the record of an attempt that left no checkpoint. Returns where."""
        folders = (self.path / f"attempt-{number}" for number in itertools.count(1))
        folder = next(folder for folder in folders if not os.path.lexists(folder))
        folder.mkdir()
        shutil.copyfile(self.recipe, folder / self.recipe.name)
        for path in (self.plot, self.tensorboard, self.metrics):  # the last marks a run as begun
            if os.path.lexists(path):
                path.rename(folder / path.name)
        return folder

    def _named(self, pattern: str) -> list[Path]:
        found = self.all_checkpoints.iterdir() if self.all_checkpoints.is_dir() else ()
        return [path for path in found if re.fullmatch(pattern, path.name)]


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, "utf-8")
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    """Puts a file, or a folder's entries, on the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
