"""Bytes to text, under one policy for every file, pipe and request.

Text is UTF-8, unless a byte order mark or its zero bytes say UTF-16 or UTF-32. A byte that is not valid there stands
for its character in Windows-1252. That reads what Windows tools save, and one bad byte spoils nothing around it.
"""

import codecs
import io
import itertools
import json
import re
from typing import BinaryIO, TextIO

_AS_WINDOWS_1252 = "gemmule.windows-1252"
# A backslash that is itself escaped, a pair of surrogates, or else half of one.
_ESCAPES = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_AS_WINDOWS_1252, _as_windows_1252)


def decode_text(content: bytes) -> str:
    return content.decode(json.detect_encoding(content), _AS_WINDOWS_1252)


def with_newlines(text: str) -> str:
    """Every system's line ends, as Python reads a file."""
    return io.StringIO(text, newline=None).read()


def with_whole_escapes(json_text: str) -> str:
    """JavaScript can cut a string within an emoji. The half that is left becomes U+FFFD, as in Go and in browsers."""
    if "\\ud" not in json_text and "\\uD" not in json_text:
        return json_text
    return _ESCAPES.sub(lambda found: "\\ufffd" if found[1] else found[0], json_text)


def open_text(file: io.BufferedReader) -> TextIO:
    """The same as a stream. Damaged UTF-16 raises a UnicodeError, since all that follows a lost byte is wrong."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    return io.TextIOWrapper(file, encoding, _AS_WINDOWS_1252 if encoding.startswith("utf-8") else "strict")


def is_unicode(file: BinaryIO) -> bool:
    """Whether it needs no Windows-1252. That is a guess, of which users should be told."""
    head = file.read(4)
    if not json.detect_encoding(head).startswith("utf-8"):
        return True
    try:
        for _ in codecs.iterdecode(itertools.chain([head], iter(lambda: file.read(1 << 20), b"")), "utf-8"):
            pass
    except UnicodeError:
        return False
    return True
