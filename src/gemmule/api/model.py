"""A loaded model."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gemmule.api import notices
from gemmule.api.conversation import Conversation
from gemmule.api.inputs import Input, InputReader, Prompt, token_list
from gemmule.api.requests import Generation, Scoring
from gemmule.api.results import Completion
from gemmule.api.stream import Stream
from gemmule.engine.engine import Engine
from gemmule.engine.sampler import Exp
from gemmule.engine.sampling import Sampling
from gemmule.errors import OptionError, OutOfMemoryError, PromptError, StateError, UnsupportedError
from gemmule.machine import available_memory
from gemmule.prompts.decoder import TextDecoder
from gemmule.prompts.encoder import PromptEncoder
from gemmule.prompts.messages import Messages, parse_messages
from gemmule.spec import ModelSpec
from gemmule.tokenizer.base import TextSetup

LARGE_RESULT_BYTES = 1 << 28


class Model:
    """Made by `gemmule.load`. Any number of threads may call it at once; their requests are batched."""

    def __init__(
        self,
        name: str,
        family: str,
        spec: ModelSpec,
        text: TextSetup,
        engine: Engine,
        exp: Exp,
        context: int,
        tuned: bool | None,
    ) -> None:
        self.name = name
        self.family = family
        self.context = context
        self.vocabulary_size = spec.vocabulary_size
        self.tuned = bool(tuned)
        self._tuned_is_guess = tuned is None
        self._text, self._engine, self._exp = text, engine, exp
        self._reader = InputReader(PromptEncoder(text, family, name), spec, context, name)
        self._hidden_tokens = frozenset(text.tokenizer.control_tokens.values()) | text.end_tokens

    def tokenize(self, text: str) -> list[int]:
        """As a raw prompt: with BOS where the model has one."""
        if not isinstance(text, str):
            raise PromptError(f"tokenize takes a string, not {type(text).__name__}.")
        return self._reader.encoder.raw(text)

    def detokenize(self, ids: Iterable[int], *, control_tokens: bool = False) -> str:
        """Control tokens are left out unless asked for."""
        tokenizer = self._text.tokenizer
        tokens = token_list(ids, max(self.vocabulary_size, tokenizer.size))
        decoder = TextDecoder(tokenizer, frozenset() if control_tokens else self._hidden_tokens, starts_text=True)
        return "".join(map(decoder.add, tokens)) + decoder.finish()

    def logits(
        self,
        prompt: Prompt,
        *,
        images: Sequence[Any] = (),
        positions: Iterable[int] | None = None,
        prefix_length: int | None = None,
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: every position, or those picked, in order. Negative ones count from the end."""
        self._refuse_images(images)
        if prefix_length is not None:
            raise OptionError(f"prefix_length is for PaliGemma; {self.name} has no two-way prefix. Leave it out.")
        read = self._reader.raw(prompt)
        picked = _positions(positions, len(read.tokens))
        if not picked:
            return np.empty((0, self.vocabulary_size), np.float32)
        if (size := 4 * len(picked) * self.vocabulary_size) > LARGE_RESULT_BYTES and size > available_memory():
            raise OutOfMemoryError(f"These logits need {size / 1e9:.1f} GB of memory. Pick fewer with positions=.")
        wanted = sorted(set(picked))
        request = Scoring(read, wanted, self.vocabulary_size)
        self._engine.submit([request])
        try:
            logits = request.result()
        except BaseException:
            self._engine.cancel(request)
            raise
        return logits if picked == wanted else logits[np.searchsorted(wanted, picked)]

    def generate(self, prompt: Prompt, *, images: Sequence[Any] = (), **sampling: Any) -> Completion:
        """Continue a prompt, with no chat template."""
        return self.stream(prompt, images=images, **sampling).result()

    def stream(self, prompt: Prompt, *, images: Sequence[Any] = (), **sampling: Any) -> Stream:
        self._refuse_images(images)
        return self._start([self._generation(self._reader.raw(prompt), self._sampling(sampling), is_reply=False)])[0]

    def chat(
        self, messages: Messages, *, tools: Sequence[Any] | None = None, thinking: bool | None = None, **sampling: Any
    ) -> Completion:
        """Answer OpenAI-style messages, or one string."""
        return self.stream_chat(messages, tools=tools, thinking=thinking, **sampling).result()

    def stream_chat(
        self, messages: Messages, *, tools: Sequence[Any] | None = None, thinking: bool | None = None, **sampling: Any
    ) -> Stream:
        if tools:
            raise UnsupportedError("Tool calls are not supported. Describe the functions in the prompt instead.")
        if thinking:
            raise UnsupportedError(f"{self.name} has no thinking mode. Leave the option out.")
        prompt = self._reader.chat(parse_messages(messages))
        return self._start([self._generation(prompt, self._sampling(sampling), is_reply=True)])[0]

    def conversation(self, system: str | None = None) -> Conversation:
        return Conversation(self, system)

    def generate_many(
        self, prompts: Iterable[Prompt], *, images: Sequence[Sequence[Any]] | None = None, **sampling: Any
    ) -> list[Completion]:
        """Batched, in order. An item that fails has finish_reason "error", and costs no other."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise PromptError(f"generate_many takes a list of prompts, not a {type(prompts).__name__}.")
        prompts, options = list(prompts), self._sampling(sampling)
        if images is not None and len(images) != len(prompts):
            raise OptionError(f"images has {len(images)} items for {len(prompts)} prompts. Give one for each.")
        results: dict[int, Completion] = {}
        requests: dict[int, Generation] = {}
        for index, prompt in enumerate(prompts):
            try:
                self._refuse_images(() if images is None else images[index])
                requests[index] = self._generation(self._reader.raw(prompt), options, is_reply=False)
            except Exception as error:
                results[index] = Completion(finish_reason="error", error=str(error))
        streams = self._start(list(requests.values()))
        try:
            for index, stream in zip(requests, streams, strict=True):
                try:
                    results[index] = stream.result()
                except StateError:
                    raise
                except Exception as error:
                    results[index] = Completion(finish_reason="error", error=str(error) or type(error).__name__)
        finally:
            for stream in streams:
                stream.cancel()
        return [results[index] for index in range(len(prompts))]

    def close(self) -> None:
        """Free the weights and the cache. Unfinished requests fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gemmule.Model {self.name}: {self.family}, context {self.context}>"

    def _refuse_images(self, images: Any) -> None:
        if images is not None and (not isinstance(images, list | tuple) or images):
            raise UnsupportedError(f"gemmule runs {self.name} on text only. Leave the images out.")

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        return Sampling.resolve(options, self._text.sampling, self.vocabulary_size)

    def _generation(self, prompt: Input, sampling: Sampling, is_reply: bool) -> Generation:
        if (room := self.context - len(prompt.tokens)) < 1:
            raise self._reader.too_long(f"{len(prompt.tokens)} tokens")
        if is_reply and self._tuned_is_guess:
            self._tuned_is_guess = False
            notices.warning(
                "%s has no chat template, so it is probably a base model, which continues text (--raw) better than it "
                "chats. Using its family's template; --tuned or --base settles the guess.",
                self.name,
            )
        tokenizer = self._text.tokenizer
        # A hidden token gives no text that a stop string could match.
        stop_tokens = self._hidden_tokens.intersection(map(tokenizer.token_id, sampling.stop))
        end_tokens = stop_tokens if sampling.ignore_eos else stop_tokens | self._text.end_tokens
        starts_text = is_reply or self._hidden_tokens.issuperset(prompt.tokens)
        decoder = TextDecoder(tokenizer, self._hidden_tokens, starts_text=starts_text, stops=sampling.stop)
        return Generation(prompt, sampling, self._exp, decoder, end_tokens, room)

    def _start(self, requests: Sequence[Generation]) -> list[Stream]:
        streams = [Stream(request.channel, partial(self._engine.cancel, request)) for request in requests]
        self._engine.submit(requests)
        return streams


def _positions(positions: Iterable[int] | None, length: int) -> list[int]:
    if positions is None:
        return list(range(length))
    picked = list(positions) if isinstance(positions, Iterable) else [positions]
    for position in picked:
        if not isinstance(position, numbers.Integral) or not -length <= position < length:
            raise OptionError(f"positions holds {position!r}, but the prompt's run from 0 to {length - 1}.")
    return [int(position) % length for position in picked]
