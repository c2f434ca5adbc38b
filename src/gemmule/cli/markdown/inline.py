"""Emphasis, code and links within a line.

CommonMark would eat characters of `2*3*4`, `__init__` and `C:\\me\\.config`. So markers count only at the edges of
words, and backslashes, HTML and entities are text.
"""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from rich.text import Text

_BEFORE_OPENER = re.compile(r"""[\s(\["'*_|“‘«—–]""")  # noqa: RUF001
_AFTER_CLOSER = re.compile(r"""[\s)\]"'*_|”’»—–…]|[.,:;!?](?!\w)|-[^\W\d]|/[*_]|$""")  # noqa: RUF001
_WILDCARD = re.compile(r"\*[.,/)]|\*\*(?:[,)]|/\*)")
_LINK = re.compile(r"(?<![\w\]])!?\[([^\[\]]+)\]\((https?://(?:[^\s()]|\([^\s()]*\))+)\)")
_STYLES = {"strong": "bold", "em": "italic"}


def _is_wide(character: str) -> bool:
    """Chinese and Japanese put no spaces between words."""
    return bool(character) and unicodedata.east_asian_width(character) in "WF"


def _emphasis(state: StateInline, silent: bool) -> bool:
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1] if start else " ", state.src[state.pos : state.pos + 1]
    is_at_start = bool(_BEFORE_OPENER.match(before)) or state.src.endswith(("*/", "_/"), 0, start)
    may_open = is_at_start and not _WILDCARD.match(state.src, start)
    may_close = before not in "\\(" and bool(_AFTER_CLOSER.match(state.src, state.pos))
    is_bold = state.src.startswith("**", start)
    for delimiter in state.delimiters[known:]:
        delimiter.open = (delimiter.open and may_open) or (is_bold and _is_wide(before) and after != " ")
        delimiter.close = (delimiter.close and may_close) or (is_bold and _is_wide(after) and before != " ")
    return True


_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis"])
_PARSER.inline.ruler.at("emphasis", _emphasis)


def styled(source: str, has_color: bool) -> Text:
    text = Text()
    starts: list[int] = []
    for token in _PARSER.parseInline(source)[0].children or ():
        if token.nesting > 0:
            starts.append(len(text))
        elif token.nesting < 0:
            start = starts.pop()
            if token.markup == "__" and (name := text.plain[start:]).isidentifier():  # as Python's special names
                text.right_crop(len(name))
                text.append(f"__{name}__")
            text.stylize(_STYLES[token.tag], start)
        elif token.type == "code_inline":
            text.append(token.content if has_color else f"{token.markup}{token.content}{token.markup}", "cyan")
        else:
            _append_words(text, token.content.replace(" \\* ", " * "))
    return text


def _append_words(text: Text, words: str) -> None:
    """A link shows its address, so that its label cannot mislead."""
    *parts, rest = _LINK.split(words)
    for before, label, address in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        text.append(before).append(label, "underline")
        if label != address:
            text.append(f" ({address})", "dim")
    text.append(rest)
