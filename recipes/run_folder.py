"""Where a run keeps what."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

_MARK = "# Resolved by tp-layers train, which --resume reads back.\n"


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

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        found = self.path.joinpath("checkpoints").glob("step-*")
        return sorted(path for path in found if re.fullmatch(r"step-\d+", path.name))

    def save_recipe(self, toml: str) -> None:
        write_atomically(self.recipe, _MARK + toml)

    def holds_files_of_others(self) -> bool:
        """Whether a new run would overwrite something that no run has written."""
        names = (self.recipe, self.metrics, self.tokenizer, Path(f"{self.tokens}.bin"))
        return not self.is_run() and any(path.exists() for path in names)

    def is_run(self) -> bool:
        return self.recipe.is_file() and self.recipe.read_bytes().startswith(_MARK.strip().encode())

    def leftovers(self) -> list[Path]:
        """Checkpoints that a kill caught while they were being written or removed."""
        found = self.path.joinpath("checkpoints").glob("step-*")
        return [path for path in found if re.fullmatch(r"step-\d+\.(partial|removed)", path.name)]

    def has_begun(self) -> bool:
        return self.metrics.exists() or bool(self.checkpoints())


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
