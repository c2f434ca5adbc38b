"""A model's tokens, sorted into the text that its reader sees and the calls that it makes."""

from collections.abc import Sequence
from typing import Any

from gemmule.chat.detokenizer import Cutter, TextDecoder
from gemmule.chat.tool_syntax import FENCES, read_calls


class Reply:
    def __init__(self, decoder: TextDecoder, stops: Sequence[str], may_call: bool) -> None:
        """Stop strings do not act inside a call, which they would only break."""
        self._decoder, self._stops, self._calls = decoder, Cutter(stops), Cutter(list(FENCES) if may_call else [])
        self.tool_calls: list[dict[str, Any]] = []
        self.thoughts: list[str] = []  # in pieces, of a model that thinks
        self.thought_tokens = 0

    @property
    def open_thought(self) -> tuple[int, int] | None:
        """While the model is thinking: the tokens that begin and end a thought."""
        return None

    @property
    def stop_sequence(self) -> str | None:
        return self._stops.mark

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, token: int) -> str:
        """The text that is now certain."""
        return self._stops.add(self._calls.add(self._decoder.add(token)))

    def finish(self) -> str:
        """What was held back. A call that was cut off comes as text, so that it is not lost unseen."""
        if self.stopped:
            return ""
        rest = self._calls.held + self._decoder.finish()
        if not self._calls.found:  # what began like a fence is text after all, and may hold a stop string
            return self._last(rest)
        self.tool_calls, rest = read_calls(rest)
        return self._stops.held + rest

    def _last(self, text: str) -> str:
        certain = self._stops.add(text)
        return certain if self.stopped else certain + self._stops.held
