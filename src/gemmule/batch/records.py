"""The records of a folder or a table, one at a time. The content decides the format."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from gemmule.batch.text_tables import Cells, column_name, csv_cells, lines_of
from gemmule.core.errors import PromptError, missing_extra
from gemmule.core.notices import notices
from gemmule.core.text import decode_text, is_unicode

# With some that Pillow cannot read, which are then reported and not passed over.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".tif", ".tiff", ".bmp", ".ppm", ".pgm", ".pbm", ".pnm"),
    *(".avif", ".heic", ".heif"),
}
PARQUET_ROWS = 64

_NO_TABLES = {
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it",
    b"\xff\xd8\xff": "one image. Name its folder",
    b"\x89PNG": "one image. Name its folder",
}


@dataclass(frozen=True)
class Record:
    place: str  # for messages, such as "line 7"
    cells: Cells = field(default_factory=dict)  # by `column_name`
    fault: str | None = None


def open_records(path: Path, columns: Collection[str], optional: Collection[str]) -> Callable[[], Iterator[Record]]:
    """Reads them from the start. `columns` are those that the prompt needs, and `optional` ones may be there."""
    if path.is_dir():
        return partial(_folder, path, warned=set())
    if not path.is_file():
        cause = "is a pipe or a device, which cannot be read again to resume" if path.exists() else "does not exist"
        raise PromptError(f"The input {path} {cause}. Name a folder of images, or a JSONL, CSV or Parquet file.")
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"PAR1"):
        return partial(_parquet, path, columns, optional)
    for magic, cure in _NO_TABLES.items():
        if head.startswith(magic):
            raise PromptError(f"{path} is {cure}.")
    with path.open("rb") as file:
        if not is_unicode(file):
            notices.warning("%s is not all UTF-8; reading the other bytes as Windows-1252.", path)
    start = decode_text(head).lstrip()
    if re.match(r"\[\s*\{", start):
        raise PromptError(f"{path} is one JSON array. Write an object on each line, as `jq -c '.[]'` does.")
    if re.match(r'\{\s*["}]', start) or path.suffix.lower() in (".jsonl", ".ndjson"):
        return partial(_json_lines, path, columns, optional)
    return partial(_csv, path, columns, optional)


def _folder(root: Path, warned: set[str]) -> Iterator[Record]:
    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:  # through a link
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
            relative = path.relative_to(root).as_posix()
            if path.suffix.lower() in IMAGE_SUFFIXES:
                yield Record(relative, {"id": relative, "image": relative, "name": path.stem})
            elif not warned:
                warned.add(relative)
                notices.warning("Passing over files that are not named as images, such as %s.", relative)


def _csv(path: Path, columns: Collection[str], optional: Collection[str]) -> Iterator[Record]:
    for line, cells, fault in csv_cells(path, columns, optional):
        yield Record(f"line {line}", cells, fault)


def _json_lines(path: Path, columns: Collection[str], optional: Collection[str]) -> Iterator[Record]:
    for number, line in enumerate(lines_of(path), 1):
        line = line.lstrip("\ufeff").strip("\x1a \t\n")
        if not line:
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield Record(f"line {number}", fault=f"It is not valid JSON: {getattr(error, 'msg', error)}.")
        else:
            is_object = isinstance(value, dict)
            fault = 'It is no JSON object. Write it as {"prompt": "..."}.'
            yield (
                _named(f"line {number}", value, columns, optional)
                if is_object
                else Record(f"line {number}", fault=fault)
            )


def _parquet(path: Path, columns: Collection[str], optional: Collection[str]) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("Reading Parquet", "parquet", error.name) from None
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            names = file.schema_arrow.names
            used = [name for name in names if column_name(name) in (*columns, *optional)]
            batches = file.iter_batches(PARQUET_ROWS, columns=used or names[:1], use_threads=False)
            for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield _named(f"row {number}", dict.fromkeys(names) | values, columns, optional)
    except (pyarrow.ArrowException, OSError) as error:
        raise PromptError(f"{path} is a damaged Parquet file: {str(error).strip()} Write it again.") from error


def _named(place: str, values: dict[str, Any], columns: Collection[str], optional: Collection[str]) -> Record:
    cells: Cells = {}
    for key, value in values.items():
        name = column_name(key)
        if name in cells and name in (*columns, *optional):
            return Record(place, cells, f"It has two columns named {name!r}. Rename one.")
        cells[name] = None if value != value else value  # pandas writes NaN for an empty cell
    return Record(place, cells)
