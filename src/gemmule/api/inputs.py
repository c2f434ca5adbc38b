"""A caller's prompt, in any of its forms, checked against the model."""

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmule.errors import ContextError, PromptError
from gemmule.prompts.encoder import PromptEncoder
from gemmule.prompts.messages import Turn
from gemmule.spec import ModelSpec
from gemmule.step import EMBEDDED

Prompt: TypeAlias = str | Sequence[int] | NDArray[Any]

# Text past this cannot be worth tokenizing: real text has about four characters to a token.
CHARACTERS_PER_TOKEN, SPARE_CHARACTERS = 32, 1 << 20


@dataclass(frozen=True)
class Input:
    tokens: list[int]
    embeddings: NDArray[np.float32] | None = None


def token_list(ids: Any, size: int) -> list[int]:
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise PromptError(f"Expected text or a list of token ids, not {type(ids).__name__}.")
    tokens = list(values)
    for index, token in enumerate(tokens):
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, numbers.Integral)):
            raise PromptError(f"Token ids must be whole numbers, but item {index} is a {type(token).__name__}.")
        if not 0 <= int(token) < size:
            raise PromptError(
                f"Token id {token} at position {index} is out of range: this model's ids run from 0 to {size - 1}. "
                "Use ids from this model's own tokenizer."
            )
    return [int(token) for token in tokens]


@dataclass(frozen=True)
class InputReader:
    encoder: PromptEncoder
    spec: ModelSpec
    context: int
    model: str

    def raw(self, prompt: Prompt) -> Input:
        if isinstance(prompt, str):
            self._check_characters(len(prompt))
            return self._tokens(self.encoder.raw(prompt))
        if getattr(prompt, "ndim", 1) == 2 and (array := np.asarray(prompt)).dtype.kind == "f":
            return self._embeddings(array)
        return self._tokens(prompt)

    def chat(self, turns: Sequence[Turn]) -> Input:
        self._check_characters(sum(len(turn.content) for turn in turns))
        return self._tokens(self.encoder.chat(turns))

    def _tokens(self, ids: Any) -> Input:
        tokens = token_list(ids, self.spec.vocabulary_size)
        self._check_length(len(tokens))
        return Input(tokens)

    def _embeddings(self, array: NDArray[Any]) -> Input:
        if array.shape[1] != self.spec.hidden_size:
            raise PromptError(f"Embeddings must have shape [tokens, {self.spec.hidden_size}], not {list(array.shape)}.")
        self._check_length(len(array))
        with np.errstate(over="ignore"):
            embeddings = array.astype(np.float32, order="C")
        if not np.isfinite(embeddings).all():
            raise PromptError("The embeddings contain NaN or infinity. Check how they were computed.")
        return Input([EMBEDDED] * len(array), embeddings)

    def _check_characters(self, count: int) -> None:
        if count > CHARACTERS_PER_TOKEN * self.context + SPARE_CHARACTERS:
            raise self.too_long(f"{count:,} characters")

    def _check_length(self, count: int) -> None:
        if not count:
            raise PromptError("The prompt is empty. Give at least one token.")
        if count > self.context:
            raise self.too_long(f"{count} tokens")

    def too_long(self, size: str) -> ContextError:
        larger = ", or load the model with a larger context (--context)" if self.context < self.spec.context else ""
        return ContextError(
            f"The prompt has {size}, but the context of {self.model} holds {self.context} tokens, "
            f"the answer included. Shorten the prompt{larger}."
        )
