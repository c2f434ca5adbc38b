"""Notes for a file's name that was typed where its text belongs. The name is sent all the same: it may be meant."""

import mimetypes
import os
import shlex

from gemmule.cli.output import note


def note_system_file(text: str | None) -> str | None:
    if text and _is_file(text):
        how = f'--system "$(cat {shlex.quote(text)})"'
        note(f"Only the name {text} is the system prompt. To send the file: {how}")
    return text


def note_prompt_file(text: str | None) -> str | None:
    if text and _is_file(text):
        kind = (mimetypes.guess_type(text)[0] or "").partition("/")[0]
        how = f"--{kind}" if kind in ("image", "audio", "video") else "<"
        note(f"Only the name {text} is sent. To send the file, put this in its place: {how} {shlex.quote(text)}")
    return text


def _is_file(text: str) -> bool:
    return os.path.isfile(text)  # noqa: PTH113 (never raises, however long the text)
