"""A chat that remembers."""

import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from gemmule.chat.history import prompt_limit
from gemmule.chat.messages import Turn, around, attached
from gemmule.chat.variables import parse_variables
from gemmule.core.errors import PromptError, StateError
from gemmule.core.notices import notices
from gemmule.core.options.sampling import SamplingOptions
from gemmule.runtime.inputs import Variables
from gemmule.runtime.requests import Generation
from gemmule.runtime.results import Completion
from gemmule.runtime.runner import Runner
from gemmule.runtime.stream import Stream


class Conversation:
    """Keeps the history, and with it the cache: a turn reads only what is new.

    When the history outgrows the context, its oldest exchanges are dropped, with a warning. The system prompt stays.
    """

    def __init__(self, model: Runner, system: str | None = None) -> None:
        if not isinstance(system, str | None):
            raise PromptError(f"system must be a string, not {type(system).__name__}.")
        self._model = model
        self._system = [Turn.of("system", system)] if system else []
        self._exchanges: list[tuple[Turn, Turn]] = []
        self._answering = threading.Lock()
        self._request: Generation | None = None
        self.token_count = 0  # of the last prompt and its answer
        self.dropped_turns = 0  # exchanges that no longer fit

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, OpenAI-style."""
        return [turn.as_message() for turn in self._turns(0)]

    def send(
        self,
        text: str,
        *,
        images: Sequence[Any] = (),
        audio: Sequence[Any] = (),
        videos: Sequence[Any] = (),
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Completion:
        return self.stream(
            text,
            images=images,
            audio=audio,
            videos=videos,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
            image_tokens=image_tokens,
            **sampling,
        ).result()

    def stream(
        self,
        text: str,
        *,
        images: Sequence[Any] = (),
        audio: Sequence[Any] = (),
        videos: Sequence[Any] = (),
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Stream:
        """A cancelled answer is kept as far as it came. A turn that fails, or gets no token, changes nothing."""
        if not isinstance(text, str):
            raise PromptError(f"A conversation takes a string, not {type(text).__name__}.")
        model = self._model
        options = model._sampling(sampling)
        variables = parse_variables(chat_template_kwargs, thinking)
        kept = model._reader.media.within(image_tokens).kept(attached(images, audio, videos))
        question = Turn.of("user", *around([text], kept))
        self._wait_for_turn()
        try:
            first = self._first_kept(question, variables, prompt_limit(model.context, options.max_tokens))
            prompt = model._reader.chat([*self._turns(first), question], variables=variables)
            request = model._generation(prompt, options, is_reply=True, variables=variables)
            if first:
                notices.warning(
                    "The conversation has outgrown the context of %d tokens: dropped the oldest %s.",
                    model.context,
                    "turn" if first == 1 else f"{first} turns",
                )
            request.dropped_messages = 2 * first
            request.on_end = lambda completion: self._record(first, question, completion)
            self._request = request
            return model._start([request])[0]
        except BaseException:
            self._answering.release()
            raise

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._wait_for_turn()
        self._exchanges = []
        self.token_count = 0
        self.dropped_turns = 0
        self._answering.release()

    def _wait_for_turn(self) -> None:
        ending = self._request is not None and self._request.cancelled
        if not self._answering.acquire(blocking=ending):
            raise StateError("This conversation is still answering. Finish or cancel that stream first.")

    def _turns(self, first: int) -> list[Turn]:
        return [*self._system, *(turn for exchange in self._exchanges[first:] for turn in exchange)]

    def _first_kept(self, question: Turn, variables: Variables, limit: int) -> int:
        reader = self._model._reader

        def fits(first: int, limit: int) -> bool:
            return len(reader.chat_tokens([*self._turns(first), question], variables=variables)[0]) <= limit

        if not self._exchanges or "chat" not in self._model.capabilities:  # it reads the last question alone
            return 0
        reader.chat([*self._system, question], variables=variables)  # too long by itself: refused before more work
        if fits(0, limit):
            return 0
        # Dropping changes the prefix and so costs a full prefill. Freeing half the room spares the next turns that.
        fixed = len(reader.chat_tokens([*self._system, Turn.of("user", "")], variables=variables)[0])
        return bisect_left(range(len(self._exchanges)), True, key=lambda first: fits(first, (fixed + limit) // 2))

    def _record(self, first: int, question: Turn, completion: Completion | None) -> None:
        if completion is not None and completion.tokens:
            self._exchanges = [*self._exchanges[first:], (question, Turn.of("assistant", completion.text))]
            self.token_count = completion.prompt_tokens + len(completion.tokens)
            self.dropped_turns += first
        self._answering.release()
