"""A line of prose: its marker, and its words wrapped under each other."""

import re
from dataclasses import dataclass, field

from rich.text import Text

from gemmule.cli.markdown.inline import styled
from gemmule.cli.markdown.screen import Screen

MAX_LIVE = 400  # characters that are parsed again for each piece
CUTS_TRIED = 12

MARKERS = re.compile(
    r"(?P<indent>[ \t]*)(?P<quotes>(?:>(?: |$))*)(?P<inner> *)(?P<item>(?:[-*+]|\d{1,9}[.)]) +)?(?P<heading>#{1,6} +)?"
)


@dataclass
class Prose:
    screen: Screen
    source: str
    lead: Text = field(default_factory=Text)  # before the first row
    hang: Text = field(default_factory=Text)  # before the others
    style: str = ""
    settled: Text = field(default_factory=Text)  # the start of the first row, which is not parsed again

    @staticmethod
    def of(screen: Screen, line: str) -> "Prose":
        found = MARKERS.match(line)
        assert found
        hang = Text(found["indent"].expandtabs(4)).append("│ " * found["quotes"].count(">"), "dim")
        hang.append(found["inner"])
        item = found["item"] or ""
        if len(hang) + len(item) > screen.width // 2:
            return Prose(screen, line)
        lead = hang + ("• " if item.startswith(("-", "*")) else item)
        hang.pad_right(len(lead) - len(hang))
        level = (found["heading"] or "").count("#")
        style = "" if not level else "bold" if level > 2 else "bold underline"
        return Prose(screen, line[found.end() :], lead, hang, style)

    def rows(self) -> list[str]:
        return self._with_margin(self._wrapped(self.source))

    def is_too_long(self, rows: list[str]) -> bool:
        return bool(self.source) and (len(self.source) > MAX_LIVE or len(rows) > self.screen.height)

    def settle(self) -> list[str]:
        """Makes the first half final, which bounds the work on a line of any length. Gives the rows that it fills."""
        cut = self._cut()
        *filled, self.settled = self._wrapped(self.source[:cut])
        self.source = self.source[cut:]
        rows = self._with_margin(filled)
        if rows:
            self.lead = self.hang
        return rows

    def _cut(self) -> int:
        """At a space, and outside any emphasis if that can be."""
        source = self.source
        half = (len(source) + 1) // 2
        spaces = [index for index in range(len(source) - 1, 0, -1) if source[index] == " "]
        spaces.sort(key=lambda index: abs(index - half))
        whole = self._styled(source).plain
        for index in spaces[:CUTS_TRIED]:
            if self._styled(source[:index]).plain + self._styled(source[index:]).plain == whole:
                return index
        return spaces[0] if spaces else half

    def _styled(self, source: str) -> Text:
        text = styled(source, self.screen.has_color)
        text.stylize(self.style)
        return text

    def _wrapped(self, source: str) -> list[Text]:
        width = max(2, self.screen.width - len(self.hang))
        return list((self.settled + self._styled(source)).wrap(self.screen.console, width, overflow="fold", tab_size=4))

    def _with_margin(self, rows: list[Text]) -> list[str]:
        return [self.screen.ansi((self.hang if index else self.lead) + row) for index, row in enumerate(rows)]
