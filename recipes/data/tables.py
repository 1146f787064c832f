"""Records in tables: CSV and TSV, Parquet and Arrow."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tp_layers.recipes.data import layouts, records
from tp_layers.recipes.data.records import Record, find_field, require_field
from tp_layers.recipes.errors import UserError
from tp_layers.recipes.streams import Advance, open_bytes
from tp_layers.recipes.text_files import read_blocks

_DELIMITERS = ",\t;|"
_TITLE_LINES = 10  # that may stand above the header


class _Header(NamedTuple):
    titles: int  # lines above it
    delimiter: str
    spaced: bool  # a space follows the delimiter, and is no part of a cell
    names: list[str]


def looks_like_csv(head: str, field: str) -> bool:
    """Whether the first line names the field, and the next rows have as many cells."""
    for delimiter in _DELIMITERS:
        header, *rows = _rows_of(io.StringIO(head), delimiter) or [[]]
        # One word on the first line could well begin a plain text, unless --field asks for it.
        is_header = len(header) > 1 or field != records.DEFAULT_FIELD
        whole = rows[:-1] if len(head) > 4000 else rows  # a long head may end inside a row
        if is_header and rows and find_field(field, _names(header)):
            return all(len(row) == len(header) for row in whole)
    return False


def read_csv_records(path: Path, field: str, advance: Advance) -> Iterator[Record]:
    blocks = read_blocks(path, advance)
    if not (head := next(blocks, "")).strip():
        return
    csv.field_size_limit(max(records.LIMIT, csv.field_size_limit()))
    title, delimiter, spaced, names = _header(head, field, path)
    require_field(field, names, f"{path}, line {title + 1}")
    if names.count(field) > 1:
        raise UserError(f"{path}, line {title + 1}: several columns are named {field!r}")
    literal = delimiter == "\t" and _has_literal_quotes(head)
    line, size = 0, 0  # where the last whole row ended, and the characters since

    def place() -> str:
        return f"{path}, line {line + 1}"

    def lines() -> Iterator[str]:
        nonlocal size
        parts = []
        for block in itertools.chain([head], blocks):
            for part in io.StringIO(block):
                if (size := size + len(part)) > records.LIMIT:
                    raise records.too_long(place())
                parts.append(part)
                if part.endswith("\n"):
                    yield "".join(parts)
                    parts.clear()
        yield "".join(parts)

    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines(), delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=True
    )
    try:
        for row in reader:
            if line > title and any(cell.strip() for cell in row):
                if len(row) < len(names) or any(row[len(names) :]):
                    raise UserError(
                        f"{place()}: {len(row)} cells under a header of {len(names)}; "
                        f"a cell that holds {delimiter!r} or a line break needs double quotes"
                    )
                yield Record(place(), dict(zip(names, row, strict=False)))
            line, size = reader.line_num, 0
    except csv.Error as error:
        raise UserError(
            f"{place()}: a quote is not closed, or is not doubled inside its cell ({error})"
        ) from None


def _names(row: list[str]) -> list[str]:
    names = [cell.strip() for cell in row]
    while names and not names[-1]:  # as spreadsheets leave them
        names.pop()
    return names


def _header(head: str, field: str, path: Path) -> _Header:
    """The first line that names the field, below titles with fewer cells. Else the first line."""
    # A single column shows no delimiter, so the file's name decides.
    delimiters = "\t" + _DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS
    guesses, widest = [], dict.fromkeys(delimiters, 0)
    for number, line in enumerate(head.split("\n")[: _TITLE_LINES + 1]):
        found = []
        for delimiter in widest:
            names = _names(_rows_of([line], delimiter)[0] if line else [])
            if (cells := sum(map(bool, names))) > widest[delimiter]:
                widest[delimiter] = cells
                found.append(_Header(number, delimiter, f"{delimiter} " in line, names))
        guesses += sorted(found, key=lambda guess: -len(guess.names))
    named = (guess for guess in guesses if find_field(field, guess.names))
    return next(named, guesses[0] if guesses else _Header(0, ",", False, []))


def _rows_of(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return list(itertools.islice(filter(None, rows), 20))


def _has_literal_quotes(head: str) -> bool:
    """Spreadsheets and pandas quote the cells of a TSV file, but most other programs do not."""
    try:
        list(csv.reader(io.StringIO(head), delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" not in str(error)  # which is only the end of the head
    return False


def read_parquet_records(path: Path, field: str, advance: Advance) -> Iterator[Record]:
    import pyarrow.parquet

    names: list[str] = []

    def batches(stream: io.BufferedReader) -> Iterator[Any]:
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        columns, first = _columns(field, file.schema_arrow.names, path), 1
        names.extend(file.schema_arrow.names)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            chunks = (group.column(number) for number in range(group.num_columns))
            read = (chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
            size = sum(chunk.total_uncompressed_size for chunk in read)
            if size > 4 * records.LIMIT * max(1, group.num_rows):  # 4 bytes a character at most
                raise records.too_long(f"{path}, from row {first}")
            rows = min(1024, max(1, (group.num_rows << 20) // max(1, size)))  # about a megabyte
            yield from file.iter_batches(rows, [index], columns, use_threads=False)
            first += group.num_rows

    with open_bytes(path, advance) as stream:
        yield from _rows(batches(stream), names, path)


def read_arrow_records(path: Path, field: str, advance: Advance) -> Iterator[Record]:
    """A Feather file, or the stream that the `datasets` library saves."""
    import pyarrow.ipc

    names: list[str] = []

    def batches(stream: io.BufferedReader) -> Iterator[Any]:
        if stream.peek(6).startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(stream)
            found = map(file.get_batch, range(file.num_record_batches))
        else:
            found = file = pyarrow.ipc.open_stream(stream)
        columns = _columns(field, file.schema.names, path)
        names.extend(file.schema.names)
        yield from (batch.select(columns) for batch in found)

    with open_bytes(path, advance) as stream:
        yield from _rows(batches(stream), names, path)


def _columns(field: str, names: list[str], path: Path) -> list[str]:
    found = require_field(field, names, str(path))
    wanted = layouts.fields_read(found.lower())
    return [name for name in names if name.lower() in wanted]


def _without_padding(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _rows(batches: Iterable[Any], names: list[str], path: Path) -> Iterator[Record]:
    """`names` has all columns once a batch has come. Those that were not read are None."""
    import pyarrow

    number = 0
    try:
        for batch in batches:
            batch.validate(full=True)
            for row in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                fields = {name: _without_padding(row.get(name)) for name in names}
                yield Record(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"{path}: the table is damaged or incomplete ({cause})") from None
