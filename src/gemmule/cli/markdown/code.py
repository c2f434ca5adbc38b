"""A fenced block of code, highlighted line by line."""

import contextlib
import re

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Error, String, Whitespace
from pygments.util import ClassNotFound
from rich.syntax import Syntax
from rich.text import Text

MAX_LEXED = 2000  # characters that are read to colour one line

_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours, which suit its background


class CodeBlock:
    def __init__(self, indent: int, fence: str, language: str) -> None:
        self._end = re.compile(rf"[ \t>]{{0,{indent + 3}}}{fence}{fence[0]}*\s*")
        self._lexer = None
        self._unfinished = ""  # the lines since a string or a comment began
        with contextlib.suppress(ClassNotFound):
            self._lexer = get_lexer_by_name(language)

    def ends_with(self, line: str) -> bool:
        return bool(self._end.fullmatch(line))

    def highlighted(self, line: str, is_whole: bool) -> Text:
        text = Text(line)
        if self._lexer is None or len(line) > MAX_LEXED:
            return text
        source, offset = f"{self._unfinished}{line}\n", len(self._unfinished)
        goes_on = False
        for start, kind, value in self._lexer.get_tokens_unprocessed(source):
            end = start + len(value)
            if end > offset and kind not in Error and kind not in Whitespace:
                text.stylize(_THEME.get_style_for_token(kind), max(0, start - offset), end - offset)
            goes_on = kind in String or kind in Comment.Multiline
        if is_whole:
            self._unfinished = source if goes_on and len(source) <= MAX_LEXED else ""
        return text
