"""CSV and TSV as people save them, and plain lists of lines."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from gemmule.batch.readers.header import HEADER_ROWS, Header, find_header, is_filled
from gemmule.batch.readers.records import TEXT_COLUMNS, Record, Table, Wanted
from gemmule.batch.readers.text_file import MAX_LINE_CHARACTERS, TextFile, suffix_of
from gemmule.core.errors import PromptError
from gemmule.core.notices import notices

DELIMITERS = ",;\t|"

_NO_DELIMITER = "\x1f"  # for one column, whose text may hold any of the others
_FENCE = re.compile(r"```\w*")  # around a table that was copied from a chat
_STRAY_QUOTE = 'It has text after a closing quote. Quote the whole cell, and write a quote in it as "".'


class _OpenQuoteError(PromptError):
    pass


@dataclass(frozen=True)
class _Dialect:
    file: TextFile
    delimiter: str
    quotes: bool

    def rows(self, first_line: int = 1) -> Iterator[tuple[range, list[str] | None]]:
        """Those that are not empty, each with its lines. None stands for one with a stray quote."""
        lines = itertools.islice(self.file.lines(), first_line - 1, None)
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        reader = csv.reader(lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
        while True:
            line = first_line + reader.line_num
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if first_line + reader.line_num > line + 1 or "expected after" not in str(error):
                    raise _OpenQuoteError(
                        f"{self.file.path}: a quote on line {line} is not closed, so it takes in the rows after it. "
                        'Close it, and write a quote in a cell as "". If no cell is in quotes, use --no-quotes.'
                    ) from None
                yield range(line, line + 1), None
                continue
            if cells is None:
                return
            if any(map(is_filled, cells)):
                yield range(line, first_line + reader.line_num), cells


def open_csv(file: TextFile, wanted: Wanted, quotes: bool | None) -> Table:
    """Or a list of prompts, if it is a plain text without a header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    dialects = (_Dialect(file, delimiter, quotes is not False) for delimiter in (_NO_DELIMITER, *DELIMITERS))
    found = [(dialect, header) for dialect in dialects if (header := _header_of(dialect, wanted))]
    best = max(found, key=lambda pair: pair[1].rank, default=None)
    if best and "\0" in "".join(best[1].names):
        raise PromptError(f"{file.path} is not text. Name a table, a list of prompts, or a folder.")
    if _is_a_list(file, wanted, found):
        return Table(lambda _: _lines(file, wanted.text_column), (file.path,))
    if best is None:
        return Table(lambda _: iter(()))
    dialect, header = best
    header.check(file.path, wanted)
    is_tsv = dialect.delimiter == "\t" or (dialect.delimiter == _NO_DELIMITER and suffix_of(file.path) == ".tsv")
    if quotes is None and is_tsv and _quotes_are_text(dialect, header):
        notices.warning("%s: its quotes enclose no cells, so they are read as text.", file.path)
        dialect = replace(dialect, quotes=False)
    return Table(lambda _: _records(dialect, header), (file.path,), header=header.columns)


def _header_of(dialect: _Dialect, wanted: Wanted) -> Header | None:
    rows = []
    with suppress(_OpenQuoteError):  # the wrong delimiter can cause that. With the right one, the rows report it
        for lines, cells in itertools.islice(dialect.rows(), HEADER_ROWS):
            if cells and not cells[0].lower().startswith("sep="):
                rows.append((lines.start, cells))
    return find_header(rows, wanted)


def _is_a_list(file: TextFile, wanted: Wanted, found: list[tuple[_Dialect, Header]]) -> bool:
    """Excel saves tables with tabs as .txt too. Without tabs, a word that names a column must be on the first line."""
    if suffix_of(file.path) not in (".txt", ".text", ".md") or not wanted.is_met_by(TEXT_COLUMNS):
        return False
    for dialect, header in found:
        has_tabs = dialect.delimiter == "\t" and header.width > 1
        if header.known and wanted.is_met_by(header.names) and (has_tabs or not header.rows_above):
            return False
    first_lines = itertools.islice(filter(is_filled, file.lines()), HEADER_ROWS)
    tabs = {line.lstrip().count("\t") for line in first_lines}
    return len(tabs) != 1 or tabs == {0}


def _lines(file: TextFile, column: str) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if is_filled(line):
            yield Record(f"line {number}", {column: line.rstrip("\n")}, is_typed=True)


def _quotes_are_text(dialect: _Dialect, header: Header) -> bool:
    """Spreadsheets quote the cells of TSV as in CSV. Most other programs write quotes like any other character."""
    plain_rows = replace(dialect, quotes=False).rows(header.line)
    if next(plain_rows)[1] != header.names:
        return False  # the header itself is in quotes
    with_quotes = (cells for _, cells in plain_rows if cells and '"' in "".join(cells))
    each_line_is_a_row = all(len(cells) == len(header.names) for cells in with_quotes)
    joined = None  # the first lines that quotes make one row of
    try:
        for lines, cells in dialect.rows(header.line):
            if cells is None:
                return each_line_is_a_row
            joined = joined or (lines if len(lines) > 1 else None)
    except _OpenQuoteError:
        return each_line_is_a_row
    if joined and each_line_is_a_row:
        where = f"{dialect.file.path}: lines {joined[0]} to {joined[-1]}"
        if header.width > 1:
            raise PromptError(
                f"{where} are one row if quotes enclose cells, and {len(joined)} rows if they are text. "
                "Say which, with --quotes or --no-quotes."
            )
        # With one column, any cell of several lines looks so.
        notices.warning("%s are in quotes, and so one row. If each line is a row, use --no-quotes.", where)
    return False


def _records(dialect: _Dialect, header: Header) -> Iterator[Record]:
    is_fenced = header.rows_above and _FENCE.fullmatch(next(dialect.file.lines()).strip())
    columns = len(header.names)
    for lines, cells in dialect.rows(header.line):
        place = f"line {lines.start}"
        if cells is None:
            yield Record(place, fault=_STRAY_QUOTE)
        elif header.is_above(lines.start, cells) and not (is_fenced and cells == ["```"]):
            fault = None
            if any(map(is_filled, cells[columns:])):
                cure = f"Put quotes around a cell that holds {dialect.delimiter!r}."
                fault = f"It has {len(cells)} cells for {columns} columns. {cure}"
            yield Record(place, header.values_of(cells), fault, is_typed=True)
