"""Excel's and LibreOffice's files, through calamine."""

import itertools
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gemmule.batch.readers.header import HEADER_ROWS, Header, NumberedRow, find_header, is_filled
from gemmule.batch.readers.records import Record, Table, Wanted
from gemmule.core.errors import OptionError, PromptError
from gemmule.core.notices import notices

# A sheet is held whole, with 32 bytes for each cell between its corners.
MAX_CELLS = 100_000_000
MAX_UNPACKED_BYTES = 4 << 30

_CORNERS = re.compile(rb'<(?:\w+:)?dimension ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')


def is_workbook(path: Path, head: bytes) -> bool:
    if head.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.startswith("xl/") or name == "content.xml" for name in archive.namelist())
    return head.startswith(b"\xd0\xcf\x11\xe0")


def open_workbook(path: Path, wanted: Wanted, name: str | None) -> Table:
    """Without a name, the first sheet that has the most wanted columns."""
    import python_calamine as calamine

    try:
        if zipfile.is_zipfile(path):
            _check_size(path)
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)  # by its content, whatever its suffix
        tables = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        names = [each.name for each in tables if each.visible == calamine.SheetVisibleEnum.Visible]
        if name is not None:
            names = [each.name for each in tables if each.name.casefold() == name.casefold()]
            if not names:
                listed = ", ".join(each.name for each in tables)
                raise OptionError(f"{path} has no sheet {name!r}. Its sheets are: {listed}.")
        headers = {each: header for each in names if (header := _header_of(book.get_sheet_by_name(each), wanted))}
        if not headers:
            return Table(lambda _: iter(()))
        chosen = max(headers, key=lambda each: headers[each].known)
        sheet = book.get_sheet_by_name(chosen)
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise PromptError(f"{path} is a workbook that cannot be read: {error}. Save it again, or as CSV.") from None
    header = headers.pop(chosen)
    header.check(path, wanted)
    if headers:
        notices.warning("%s: reading the sheet %r, and not %s. --sheet names another.", path, chosen, list(headers))
    return Table(lambda _: _records(sheet, header), header=header.columns)


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        parts = [each for each in archive.infolist() if each.filename.endswith((".xml", ".bin"))]
        if sum(each.file_size for each in parts) > MAX_UNPACKED_BYTES:
            raise PromptError(f"{path} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, the limit. Save it as CSV.")
        for part in parts:
            with archive.open(part) as file:
                corners = _CORNERS.search(file.read(4096))
            if corners and _cell_count(*corners.groups()) > MAX_CELLS:
                raise PromptError(
                    f"{path} has a sheet that reaches to {(corners[3] + corners[4]).decode()}, and the limit is "
                    f"{MAX_CELLS:,} cells. Delete the rows and columns beyond the table, or save it as CSV."
                )


def _cell_count(left: bytes, top: bytes, right: bytes, bottom: bytes) -> int:
    first, last = (
        sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(column)))
        for column in (left, right)
    )
    return (last - first + 1) * (int(bottom) - int(top) + 1)


def _header_of(sheet: Any, wanted: Wanted) -> Header | None:
    return find_header(list(itertools.islice(_rows(sheet), HEADER_ROWS)), wanted)


def _rows(sheet: Any) -> Iterator[NumberedRow]:
    if sheet.start is None:
        return
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if any(map(is_filled, cells)):
            yield number, list(map(_value, cells))


def _value(cell: Any) -> Any:
    """A workbook has one type for all numbers."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell


def _records(sheet: Any, header: Header) -> Iterator[Record]:
    for number, cells in _rows(sheet):
        if header.is_above(number, cells):
            yield Record(f"row {number}", header.values_of(cells), is_typed=True)
