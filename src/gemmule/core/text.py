"""Text as people save it."""

import json
from collections.abc import Callable


def decode_text(content: bytes, on_guess: Callable[[], object] = lambda: None) -> str:
    """UTF-8, or what Windows tools write: a byte order mark, UTF-16, or Windows-1252, which is a guess."""
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        on_guess()
        return content.decode("cp1252", errors="replace")
