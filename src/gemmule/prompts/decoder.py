"""Tokens back to text: whole characters only, and never any part of a stop string."""

import codecs
from collections.abc import Sequence

from gemmule.tokenizer.base import Tokenizer


class TextDecoder:
    def __init__(
        self, tokenizer: Tokenizer, hidden: frozenset[int], *, starts_text: bool, stops: Sequence[str] = ()
    ) -> None:
        """`hidden` tokens give no text. At the start of a text, the space that the tokenizer adds is dropped."""
        self._tokenizer, self._hidden, self._stops = tokenizer, hidden, stops
        self._drop_space = starts_text and tokenizer.adds_leading_space
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        if token in self._hidden:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._utf8.decode(data)
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = next(
            (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held + self._utf8.decode(b"", final=True)
