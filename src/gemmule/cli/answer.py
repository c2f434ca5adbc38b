"""Showing an answer as it is written. A pipe gets its exact text."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from gemmule import Completion, Stream
from gemmule.cli import signals
from gemmule.cli.output import escaped, write


class _Writer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None:
        """Ends the line. More may be written after it."""


class _Plain:
    def __init__(self) -> None:
        self._last = "\n"

    def write(self, text: str) -> None:
        write(text, sys.stdout)
        self._last = text or self._last

    def close(self) -> None:
        if not self._last.endswith("\n"):
            self.write("\n")


class _Markdown:
    def __init__(self) -> None:
        from gemmule.cli.markdown.renderer import Renderer  # slow to import

        self._renderer = Renderer(sys.stdout)

    def write(self, text: str) -> None:
        self._renderer.write(escaped(text))

    def close(self) -> None:
        self._renderer.close()


def is_prose(raw: bool, sampling: Mapping[str, Any]) -> bool:
    """Continued text is no Markdown, and neither is one that a grammar shapes."""
    return not raw and all(sampling.get(name) is None for name in ("json_schema", "regex", "grammar"))


def _writer(markdown: bool) -> _Writer:
    return _Markdown() if markdown and sys.stdout.isatty() and os.environ.get("TERM") != "dumb" else _Plain()


def print_answer(text: str, markdown: bool) -> None:
    writer = _writer(markdown)
    writer.write(text)
    writer.close()


def print_stream(stream: Stream, markdown: bool) -> Completion:
    """Ctrl-C cancels the stream, ends the line and is raised again. Thoughts go to stderr."""
    is_thinking = False
    late: list[str] = []
    with stream, _undisturbed(stream) as interrupts, contextlib.closing(_writer(markdown)) as writer:
        for piece in stream:
            if piece.thinking:
                if not is_thinking and sys.stdout.isatty():
                    writer.close()
                write(piece.thinking, sys.stderr, style="2;3")
                is_thinking = True
            if is_thinking and (piece.text or piece.completion):
                is_thinking = False
                write("\n\n", sys.stderr)
            (late.append if interrupts else writer.write)(piece.text)
        writer.write("".join(late))
    if interrupts:
        raise KeyboardInterrupt
    return stream.result()


@contextlib.contextmanager
def _undisturbed(stream: Stream) -> Iterator[list[int]]:
    """On a terminal, the first Ctrl-C only cancels: the screen then shows all that a chat remembers of the answer."""
    interrupts: list[int] = []

    def interrupt() -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(signal.SIGINT)
        stream.cancel()

    with contextlib.ExitStack() as changes:
        if sys.stdout.isatty():
            changes.enter_context(signals.handling(signal.SIGINT, interrupt))
            _hide_typing(changes)
        yield interrupts


def _hide_typing(until: contextlib.ExitStack) -> None:
    """An echo would move the cursor, and Ctrl-C would discard output. What is typed shows at the next prompt."""
    if sys.platform != "win32":
        import termios

        def change(modes: list[Any]) -> None:
            with contextlib.suppress(OSError, termios.error):
                if os.tcgetpgrp(sys.stdout.fileno()) == os.getpgrp():  # a background job would be stopped
                    termios.tcsetattr(sys.stdout, termios.TCSANOW, modes)

        with contextlib.suppress(OSError, termios.error):
            modes = termios.tcgetattr(sys.stdout)
            until.callback(change, modes)
            change([*modes[:3], modes[3] & ~termios.ECHO | termios.NOFLSH, *modes[4:]])
