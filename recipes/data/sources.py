"""Which files `--data` stands for, which it leaves out, and why."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tp_layers.recipes.data.formats import TEXT, NotData, format_by_name, format_of
from tp_layers.recipes.data.prefixes import files_of_prefix
from tp_layers.recipes.data.records import DEFAULT_FIELD
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.run_folder import RunFolder

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|(md5|sha\d*)sums)([-_.].*)?",
    re.IGNORECASE,
)
# What the `datasets` library and Kaggle put beside records.
_METADATA = re.compile(r"(dataset[-_](infos?|dict|metadata)|state)\.json")
_LINES_SHOWN = 12


@dataclasses.dataclass
class Source:
    path: Path
    format: str
    documents: int = 0
    unused: int = 0  # records without text, or without an answer to learn
    unread: set[str] = dataclasses.field(default_factory=set)  # fields beside its conversations


@dataclasses.dataclass
class Listing:
    data: Path
    sources: list[Source]
    skipped: dict[Path, str]  # with the reason

    def report(self) -> list[str]:
        """A line for each file, or if they are many, for each format and each reason."""
        lines = []
        for format, sources in _grouped([(source.format, source) for source in self.sources]):
            count = sum(source.documents for source in sources)
            line = f"read {self._names([s.path for s in sources])} as {format}"
            if format != TEXT:
                line += f": {count:,} record{'s' * (count != 1)}"
            if unused := sum(source.unused for source in sources):
                line += f", and {unused:,} with nothing to learn from"
            if unread := sorted({name for source in sources for name in source.unread}):
                line += f"; fields not used: {', '.join(unread)}"
            lines.append(line)
        for reason, paths in _grouped([(why, path) for path, why in self.skipped.items()]):
            lines.append(f"skipped {self._names(paths)}: {reason}")
        return lines

    def name(self, path: Path) -> str:
        return path.name if path == self.data else path.relative_to(self.data).as_posix()

    def _names(self, paths: list[Path]) -> str:
        return self.name(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")


def _grouped(pairs: list[tuple[str, object]]) -> list[tuple[str, list]]:
    if len(pairs) <= _LINES_SHOWN:
        return [(key, [value]) for key, value in pairs]
    groups = collections.defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return list(groups.items())


def list_files(data: Path, field: str = DEFAULT_FIELD) -> Listing:
    """Reads only the start of each file."""
    data = Path(os.path.expanduser(data))
    if data.is_dir():
        listing = _list_folder(data, field)
    elif data.is_file():
        listing = Listing(data, [Source(data, format_of(data, field))], {})
    elif data.is_fifo():
        raise UserError(
            f"{data} is a pipe, which the ranks cannot share: "
            "run `tp-layers prepare` on it, and pass that prefix"
        )
    elif data.exists():
        raise UserError(f"{data} is neither a file nor a folder")
    elif data.is_symlink():
        raise UserError(f"{data} is a broken link to {os.readlink(data)}")
    else:
        raise UserError(f"{data}: no such file or folder")
    if field not in ("", DEFAULT_FIELD) and all(s.format == TEXT for s in listing.sources):
        raise UserError(
            f"--field is {field!r}, but {data} is plain text, without such a field or column"
        )
    return listing


def _list_folder(folder: Path, field: str) -> Listing:
    sources, skipped = [], dict[Path, str]()
    files = list(_walk(folder, {}, skipped))
    prefixes = [str(path)[:-4] for path in files if path.suffix == ".idx"]
    prefixes = [prefix for prefix in prefixes if os.path.exists(f"{prefix}.bin")]
    tokenized = {path for prefix in prefixes for path in files_of_prefix(prefix)}
    for path in files:
        if path in tokenized:
            skipped[path] = "tokenized already"
            continue
        try:
            sources.append(Source(path, format_of(path, field)))
        except NotData as error:
            if format_by_name(path):  # it was meant to be data
                raise
            skipped[path] = error.kind
    about = {source.path for source in sources if _is_about_the_data(source)}
    others = [source for source in sources if source.path not in about]
    # In a folder of plain texts, a README is one of them.
    if any(source.format != TEXT for source in others) or (skipped and not others):
        sources, skipped = others, skipped | dict.fromkeys(about, "about the data")
    listing = Listing(folder, sources, dict(sorted(skipped.items())))
    if sources:
        return listing
    if prefixes:
        raise UserError(
            f"{folder} holds .bin/.idx pairs, and no text: pass one prefix, such as {prefixes[0]}"
            + "; Megatron's tools/merge_datasets.py joins several" * (len(prefixes) > 1)
        )
    raise UserError("; ".join([f"{folder}: the folder has no files to read", *listing.report()]))


def _is_about_the_data(source: Source) -> bool:
    names = _ABOUT_THE_DATA if source.format == TEXT else _METADATA
    return bool(names.fullmatch(source.path.name))


def _walk(folder: Path, seen: dict[Path, Path], skipped: dict[Path, str]) -> Iterator[Path]:
    """In name order and through links. `seen` gives the first name of each folder."""
    seen[folder.resolve()] = folder
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from None
    for path in entries:
        if path.name.startswith("."):
            if ".tp-layers-" not in path.name:  # the lock and the draft of a `prepare`
                skipped[path] = "hidden"
        elif path.is_file():
            yield path
        elif not path.is_dir():
            skipped[path] = "not a regular file" if path.exists() else "a broken link"
        elif RunFolder(path).is_run():
            skipped[path] = "a run's folder"
        elif (real := path.resolve()) in seen:
            skipped[path] = f"the same folder as {seen[real]}"
        elif folder.resolve().is_relative_to(real):
            skipped[path] = "a link to a folder above it"
        else:
            yield from _walk(path, seen, skipped)
