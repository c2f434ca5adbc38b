"""Text files and CSV as people save them, read as a stream."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from gemmule.core.errors import PromptError
from gemmule.core.text import open_text

Cells = dict[str, Any]

MAX_LINE_CHARACTERS = 64 << 20
HEADER_RECORDS = 50  # the header is among the first so many that are not empty
DELIMITERS = ",;\t|"

_NO_DELIMITER = "\x1f"  # for one column, whose text may hold any of the others
_UNDECODED = re.compile("[\udc80-\udcff]")


def column_name(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def is_undecoded(text: str) -> bool:
    return bool(_UNDECODED.search(text))


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        try:
            for line in iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise PromptError(f"{path} has a line of over {MAX_LINE_CHARACTERS:,} characters, the limit.")
                yield line
        except UnicodeError as error:
            raise PromptError(f"{path} is cut off or damaged: it is not all {file.encoding}. Save it again.") from error


def csv_cells(
    path: Path, needed: Collection[str], optional: Collection[str]
) -> Iterator[tuple[int, Cells, str | None]]:
    """Each row's line, its cells, and what is wrong with it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    found = _find_header(path, needed, optional)
    if not found:
        return
    delimiter, header_line, names = found
    for name in (*needed, *optional):
        if names.count(name) > 1:
            raise PromptError(f"{path} has two columns named {name!r}, on line {header_line}. Rename one.")
    for line, cells in _records(path, delimiter, first_line=header_line):
        if cells is None:
            yield line, {}, 'It has text after a closing quote. Quote the whole cell, and write a quote in it as "".'
            continue
        repeats_header = len(names) > 1 and list(map(column_name, cells)) == names  # as joined files do
        if line > header_line and not repeats_header:
            row: Cells = dict(zip(names, cells, strict=False))
            if "id" in row:
                row["id"] = row["id"].strip()
            cure = f"Put quotes around a cell that holds {delimiter!r}."
            is_long = any(map(str.strip, cells[len(names) :]))
            yield line, row, f"It has {len(cells)} cells for {len(names)} columns. {cure}" if is_long else None


def _find_header(path: Path, needed: Collection[str], optional: Collection[str]) -> tuple[str, int, list[str]] | None:
    """The record that names the most known columns; of those the first, split into the most cells."""
    best = None
    best_rank = (0, 0, 0)
    known = {*needed, *optional}
    for delimiter in (_NO_DELIMITER, *DELIMITERS):
        try:
            for line, cells in itertools.islice(_records(path, delimiter), HEADER_RECORDS):
                names = list(map(column_name, cells or ()))
                rank = (len(known.intersection(names)), -line, len(names))
                if any(names) and not names[0].startswith("sep=") and (best is None or rank > best_rank):
                    best = (delimiter, line, names)
                    best_rank = rank
        except _OpenQuoteError:
            pass  # the wrong delimiter can cause that. With the right one, reading the rows reports it
    if best and "\0" in "".join(best[2]):
        raise PromptError(f"{path} is not text. Name a folder of images, or a JSONL, CSV or Parquet file.")
    return best


class _OpenQuoteError(PromptError):
    pass


def _records(path: Path, delimiter: str, first_line: int = 1) -> Iterator[tuple[int, list[str] | None]]:
    """Those that are not empty, with the line that each starts on. None stands for one with a stray quote."""
    lines = itertools.islice(lines_of(path), first_line - 1, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if first_line + reader.line_num > line + 1 or "expected after" not in str(error):
                cause = f"a quote on line {line} is not closed, so it takes in the rows after it"
                raise _OpenQuoteError(f'{path}: {cause}. Close it, and write a quote in a cell as "".') from None
            yield line, None
            continue
        if cells is None:
            return
        if "".join(cells).strip().strip("\x1a"):
            yield line, cells
