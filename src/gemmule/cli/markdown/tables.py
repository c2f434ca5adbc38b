"""A table, in aligned columns."""

import re
from collections.abc import Callable, Sequence

from rich import box
from rich.console import JustifyMethod
from rich.table import Table
from rich.text import Text

LEAST_COLUMN_WIDTH = 8  # with its padding

_CELL = re.compile(r"((?:\\\||`[^`]*`|[^|])*)\|")
_ALIGNMENT = re.compile(r":?-+:?")


def table_of(lines: Sequence[str], width: int, styled: Callable[[str], Text]) -> Table | None:
    """None if they are no table, or if it could not show every character."""
    rows = [_cells(line) for line in lines]
    if len(rows) < 2 or not rows[1] or not all(map(_ALIGNMENT.fullmatch, rows[1])):
        return None
    heads, alignments, *body = rows
    if len(heads) != len(alignments) or len(heads) * LEAST_COLUMN_WIDTH > width:
        return None
    if any(len(row) > len(heads) for row in body):
        return None
    table = Table(box=box.SQUARE, border_style="dim", show_edge=False, pad_edge=False)
    for head, alignment in zip(heads, alignments, strict=True):
        justify: JustifyMethod = "left" if alignment[-1] != ":" else "center" if alignment[0] == ":" else "right"
        table.add_column(styled(head), justify=justify, overflow="fold")
    for row in body:
        table.add_row(*map(styled, row))
    return table


def _cells(line: str) -> list[str]:
    inner = line.strip().removeprefix("|")
    closed = inner if inner.endswith("|") and not inner.endswith("\\|") else f"{inner} |"
    return [cell.strip().replace("\\|", "|").expandtabs(1) for cell in _CELL.findall(closed)]
