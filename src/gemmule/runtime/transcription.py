"""Speech to text. A sound is cut at its pauses into pieces that the model takes, and each piece is one chat."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmule.chat.languages import NAMES, language_name
from gemmule.core.errors import OptionError
from gemmule.core.notices import notices
from gemmule.core.sampling import without_unset
from gemmule.runtime.results import Completion
from gemmule.runtime.runner import Runner
from gemmule.runtime.stream import Stream

if TYPE_CHECKING:
    from gemmule.media.sound import Sound

# Half a minute of fast speech takes a few hundred tokens. The limit ends a model that repeats itself.
SAMPLING: dict[str, Any] = {"temperature": 0, "max_tokens": 1024}
PIECES_AT_ONCE = 8
SILENCE = 2.0**-14  # the peak of a 16-bit file that holds only dither

# The words of Google's guide to speech recognition.
_FORMATTING = (
    "Follow these specific instructions for formatting the answer:\n"
    "* Only output the transcription, with no newlines.\n"
    "* When transcribing numbers, write the digits, i.e. write 1.7 and not one point seven, "
    "and write 3 instead of three."
)


@dataclass(frozen=True, kw_only=True)
class TranscriptSegment:
    start: float  # in seconds. These are the cuts between pieces, and no times of words
    end: float
    text: str
    completion: Completion = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    seconds: float
    segments: list[TranscriptSegment]  # silent pieces have none
    truncated: bool  # the text of some piece was cut off by max_tokens or the context


class Transcription:
    """One sound's pieces, and what the model is asked about each."""

    def __init__(self, model: Runner, audio: Any, language: str | None, prompt: str | None) -> None:
        self.language = _language(language)
        self._request = _request(self.language, prompt)
        pieces = model._reader.media.sounds.open_in_pieces(audio)
        self._seconds = pieces[-1].start + pieces[-1].seconds
        # Given silence, a model invents words.
        self._pieces: list[Sound] = [piece for piece in pieces if np.abs(piece.samples).max() > SILENCE]
        if not self._pieces:
            notices.warning("The sound is silent, so its transcript is empty.")

    def chats(self, at_once: int) -> list[list[list[dict[str, Any]]]]:
        """In order, in groups that may run together."""
        chats = [
            [{"role": "user", "content": [{"type": "text", "text": self._request}, {"type": "audio", "audio": piece}]}]
            for piece in self._pieces
        ]
        return [chats[first : first + at_once] for first in range(0, len(chats), at_once)]

    def transcript(self, completions: Sequence[Completion]) -> Transcript:
        segments = [
            TranscriptSegment(
                start=piece.start, end=piece.start + piece.seconds, text=each.text.strip(), completion=each
            )
            for piece, each in zip(self._pieces, completions, strict=True)
        ]
        cut = [segment for segment in segments if segment.completion.finish_reason == "length"]
        if cut:
            times = ", ".join(f"{segment.start:.0f}" for segment in cut)
            notices.warning("The transcript was cut off in the pieces that start at %s s: raise max_tokens.", times)
        text = " ".join(segment.text for segment in segments if segment.text)
        return Transcript(text=text, seconds=self._seconds, segments=segments, truncated=bool(cut))


def run_transcription(
    work: Transcription, stream_chat: Callable[..., Stream], sampling: Mapping[str, Any]
) -> Transcript:
    options = SAMPLING | without_unset(sampling)
    completions = []
    for group in work.chats(PIECES_AT_ONCE):
        with ExitStack() as running:
            streams = [running.enter_context(stream_chat(chat, **options)) for chat in group]
            completions += [stream.result() for stream in streams]
    return work.transcript(completions)


def _language(given: str | None) -> str | None:
    if given is None:
        return None
    if isinstance(given, str):
        by_name = {name.lower(): name for name in NAMES.values()}
        name = language_name(given) or by_name.get(given.lower())
        if name:
            return name
    raise OptionError(f"language must be an ISO 639-1 code such as 'en', or a language's name, not {given!r:.60}.")


def _request(language: str | None, prompt: str | None) -> str:
    if not isinstance(prompt, str | None):
        raise OptionError(f"prompt must be a string, not {type(prompt).__name__}.")
    spoken = f"{language} into {language} text" if language else "its original language"
    context = (
        f"\n* Spell names and terms as in this context, which is not to be transcribed: {prompt}" if prompt else ""
    )
    return f"Transcribe the following speech segment in {spoken}.\n\n{_FORMATTING}{context}"
