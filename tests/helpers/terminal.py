"""A terminal emulator that others wrote, with all that has scrolled away."""

import io

import pyte


class Terminal(io.TextIOBase):
    def __init__(self, columns=60, lines=12, adds_returns=True):
        self.screen = pyte.HistoryScreen(columns, lines, history=100_000)
        self._stream = pyte.Stream(self.screen)
        self._adds_returns = adds_returns  # as the kernel does
        self.received = ""

    def write(self, text):
        self.received += text
        self._stream.feed(text.replace("\n", "\r\n") if self._adds_returns else text)

    def isatty(self):
        return True

    def cells(self):
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.lines))]
        return [[row[x] for x in range(self.screen.columns)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.cells()).rstrip()

    def text_that(self, is_wanted):
        return "".join(cell.data for row in self.cells() for cell in row if is_wanted(cell))
