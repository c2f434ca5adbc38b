"""Sorts an answer's lines into prose, code and tables. Only the unfinished line, or table, is ever drawn again."""

import re
from typing import TextIO

from rich.cells import cell_len
from rich.text import Text

from gemmule.cli.markdown.code import MAX_LEXED, CodeBlock
from gemmule.cli.markdown.inline import styled
from gemmule.cli.markdown.prose import MARKERS, Prose
from gemmule.cli.markdown.screen import Screen
from gemmule.cli.markdown.tables import table_of

MAX_TABLE_LINE = 2000
RULE_WIDTH = 40

_STEPS = re.compile(r"[^\n]{1,200}\n?|\n")
_FENCE = re.compile(r"(?P<before>[ \t>]*(?:(?:[-*+]|\d+[.)]) +)?)(?P<fence>`{3,}(?!.*`)|~{3,}(?!.*~))\s*(?P<info>.*)")
_RULE = re.compile(r" {0,3}([-*_])(?: *\1){2,} *")


class Renderer:
    """The text must hold no control characters but tabs and newlines."""

    def __init__(self, file: TextIO) -> None:
        self._screen = Screen(file)
        self._line = ""  # unfinished, or as much of it as is not final
        self._long_prose: Prose | None = None
        self._spilled = 0  # characters of a line of code that is wider than the screen, and only appended to
        self._code: CodeBlock | None = None
        self._table_lines: list[str] = []
        self._table_rows: list[str] = []  # those lines as written, which stand in until their widths are known
        self._in_list = False
        self._may_indent_code = True

    def write(self, text: str) -> None:
        self._screen.measure()
        for step in _STEPS.findall(text):
            self._line += step.removesuffix("\n")
            self._draw(is_whole=step.endswith("\n"))
        self._screen.flush()

    def close(self) -> None:
        """Leaves the cursor at the start of an empty row."""
        if self._line or self._long_prose:
            self._draw(is_whole=True)
        self._end_table()
        self._screen.flush()

    def _draw(self, is_whole: bool) -> None:
        line = self._line
        if self._long_prose:
            self._long_prose.source = line
            self._draw_prose(self._long_prose, is_whole)
        elif self._code and is_whole and not self._spilled and self._code.ends_with(line):
            self._code = None
            self._draw_rule(line[: len(line) - len(line.lstrip())], "")
        elif self._code or self._spilled:
            self._draw_code(is_whole)
        elif line.lstrip().startswith("|") and len(line) <= MAX_TABLE_LINE:
            self._draw_table_line(is_whole)
        elif line.strip() or is_whole or len(line) > MAX_TABLE_LINE:
            self._end_table()
            self._draw_block(line, is_whole)
        if is_whole:
            self._line, self._long_prose, self._spilled = "", None, 0

    def _draw_block(self, line: str, is_whole: bool) -> None:
        is_indented = line.startswith(("    ", "\t"))
        fence = _FENCE.fullmatch(line) if is_whole else None
        markers = MARKERS.match(line)
        assert markers
        if fence:
            self._code = CodeBlock(len(fence["before"]), fence["fence"], fence["info"].partition(" ")[0])
            self._draw_rule(fence["before"], fence["info"])
        elif is_indented and self._may_indent_code and not self._in_list and not markers["item"]:
            self._draw_code(is_whole)
            return
        elif is_whole and _RULE.fullmatch(line):
            self._draw_rule("", "")
        else:
            if markers["item"] or (line and not markers["indent"]):
                self._in_list = bool(markers["item"])
            self._draw_prose(Prose.of(self._screen, line), is_whole)
        if is_whole or self._long_prose:
            self._may_indent_code = not line.strip() or line.rstrip().endswith(":")

    def _draw_rule(self, before: str, title: str) -> None:
        rule = Text(f"{before}── {title} " if title else before)
        rule.pad_right(max(0, min(RULE_WIDTH, self._screen.width) - rule.cell_len), "─")
        rule.stylize("dim")
        self._screen.draw(Prose(self._screen, "", settled=rule).rows())

    def _draw_prose(self, prose: Prose, is_whole: bool) -> None:
        done: list[str] = []
        while prose.is_too_long(rows := prose.rows()) and not is_whole:
            done += prose.settle()
            self._long_prose, self._line = prose, prose.source
        if is_whole:
            self._screen.draw(rows)
        else:
            self._screen.draw(done, rows)

    def _draw_code(self, is_whole: bool) -> None:
        """It gets no margin and no line breaks of ours, so that it can be copied."""
        line, screen = self._line, self._screen
        text = self._code.highlighted(line, is_whole) if self._code else Text(line)
        if not self._spilled and cell_len(line.replace("\t", " " * 8)) <= screen.width:
            row = screen.ansi(text)
            screen.draw(*(([row], [""]) if is_whole else ([], [row])))
            return
        if not self._spilled:
            screen.draw([])
        screen.append(screen.ansi(text[self._spilled :]) + "\n" * is_whole)
        self._line = line[: MAX_LEXED + 1]
        self._spilled = len(self._line)

    def _draw_table_line(self, is_whole: bool) -> None:
        rows = Prose(self._screen, self._line).rows()
        if is_whole:
            self._table_lines.append(self._line)
            self._table_rows += rows
            rows = [""]
        height = self._screen.height
        self._screen.draw([], (self._table_rows[-height:] + rows)[-height:])

    def _end_table(self) -> None:
        if not self._table_lines:
            return
        screen = self._screen
        table = table_of(self._table_lines, screen.width, lambda cell: styled(cell, screen.has_color))
        if table is None:
            screen.draw(self._table_rows)
        else:
            lines = screen.console.render_lines(table, screen.console.options.update_width(screen.width), pad=False)
            screen.draw([screen.ansi(line) for line in lines])
        self._table_lines, self._table_rows = [], []
