"""CSV and TSV that a spreadsheet opens safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gemmule.batch.readers.records import as_text

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # with the full-width forms
_NUMBER = re.compile(r"-|[+-][$€£]?[0-9.,]*[0-9]([eE][+-]?[0-9]+| ?[%€])?")  # a dash stands for none


def write_csv(path: Path, names: Sequence[str], rows: Iterable[Sequence[Any]], delimiter: str) -> None:
    # Without a byte order mark, Excel would not take it for UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_cell, names))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    text = as_text(_without_binary(value)).replace("\0", "\ufffd")  # where pandas would end the cell
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _without_binary(value: Any) -> Any:
    """A photo has no place in a cell."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return f"({len(value):,} bytes)"
    if isinstance(value, dict):
        return {key: _without_binary(each) for key, each in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float):
        return list(map(_without_binary, value))
    return value
