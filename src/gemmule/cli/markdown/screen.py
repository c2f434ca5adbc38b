"""The last rows of a terminal, which may still change. All above them is written once."""

import os
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.console import Console
from rich.segment import Segment
from rich.text import Text


class Screen:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._live = [""]  # the cursor is at the end of the last
        self._unwritten: list[str] = []
        self.console = Console(file=file, force_terminal=True, color_system="standard", legacy_windows=False)
        self.has_color = not self.console.no_color
        self.measure()

    def measure(self) -> None:
        try:
            columns, lines = os.get_terminal_size(self._file.fileno())
        except OSError:
            columns, lines = self.console.size
        self.width = max(4, (columns or 80) - 1)  # terminals disagree on the cursor after a full row
        self.height = max(1, (lines or 24) - 1)  # the cursor cannot reach what has scrolled away

    def ansi(self, text: Text | Iterable[Segment]) -> str:
        segments = text.render(self.console) if isinstance(text, Text) else text
        segments = segments if self.has_color else Segment.remove_color(segments)
        return "".join(style.render(words) if style else words for words, style, _ in segments)

    def draw(self, done: Sequence[str], live: Sequence[str] = ("",)) -> None:
        """In place of the rows that were live. What changed is overwritten, not cleared first, so nothing flickers."""
        rows, shown = [*done, *live], self._live
        last = min(len(rows), len(shown)) - 1
        first = next((index for index in range(last) if rows[index] != shown[index]), last)
        above = len(shown) - 1 - first
        if not above and rows[first].startswith(shown[first]):
            self._unwritten.append("\n".join(rows[first:]).removeprefix(shown[first]))
        else:
            self._unwritten += ["\r", f"\x1b[{above}A" if above else "", "\x1b[K\n".join(rows[first:]), "\x1b[J"]
        self._live = list(live)

    def append(self, text: str) -> None:
        """For the terminal to wrap. No row may be live."""
        self._unwritten.append(text)

    def flush(self) -> None:
        text, self._unwritten = "".join(self._unwritten), []
        self._file.write(text)
        self._file.flush()
