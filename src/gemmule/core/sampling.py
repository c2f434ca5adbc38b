"""The sampling options, checked."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, cast

from gemmule.core.errors import OptionError

MAX_LOGPROBS, MAX_STOPS, MAX_STOP_CHARACTERS = 1000, 256, 1024

_INTEGER_RANGES = {
    "max_tokens": (0, math.inf),
    "top_k": (-1, math.inf),
    "seed": (-math.inf, math.inf),
    "repeat_last_n": (-1, math.inf),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_NUMBER_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
}


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    repeat_last_n: int = -1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: Any = None  # checked when it becomes a grammar
    accept_token: Callable[[int], bool] | None = None
    on_prefill: Callable[[int, int], object] | None = None
    speculate: bool = True

    @staticmethod
    def resolve(options: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary_size: int) -> "Sampling":
        """An option that is None is unset."""
        known = [option.name for option in fields(Sampling)]
        for name in options.keys() - set(known):
            close = difflib.get_close_matches(name, known, n=1)
            cure = f"Did you mean {close[0]}?" if close else f"The options are: {', '.join(known)}."
            raise OptionError(f"There is no option {name!r}. {cure}")
        given = {**defaults, **_set(options)}
        if "logit_bias" in defaults and "logit_bias" in given:  # the model's bans hold beside the caller's biases
            biases = (_biases(side["logit_bias"], vocabulary_size) for side in (defaults, given))
            given["logit_bias"] = {token: bias for side in biases for token, bias in side.items()}
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(given.get(name), bool):
                given[name] = 0 if given[name] else None
        return Sampling(**{name: _checked(name, value, vocabulary_size) for name, value in _set(given).items()})


def _set(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _checked(name: str, value: Any, vocabulary_size: int) -> Any:
    if name in _INTEGER_RANGES:
        return whole_number(name, value, *_INTEGER_RANGES[name])
    if name in _NUMBER_RANGES:
        return number(name, value, *_NUMBER_RANGES[name])
    if name == "stop":
        return _stops(value)
    if name == "logit_bias":
        return _biases(value, vocabulary_size)
    if name in ("accept_token", "on_prefill"):
        if not callable(value):
            raise OptionError(f"{name} must be a function, not {value!r}.")
    elif name != "json_schema" and value not in (True, False):
        raise OptionError(f"{name} must be True or False, not {value!r}.")
    return value


def whole_number(name: str, value: Any, least: float, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        span = f" from {least:,} to {most:,}" if most < math.inf else f" of {least} or more" * (least > -math.inf)
        raise OptionError(f"{name} must be a whole number{span}, not {value!r}.")
    return int(value)


def number(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= cast(float, value) <= most:
        raise OptionError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def _stops(value: Any) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if len(stops) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_CHARACTERS for s in stops):
        raise OptionError(f"stop must be a string of 1 to {MAX_STOP_CHARACTERS} characters, or up to {MAX_STOPS} such.")
    return stops


def _biases(value: Any, vocabulary_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise OptionError(f"logit_bias must map token ids to numbers, not be {value!r}.")
    biases = {}
    for key, bias in value.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key  # as in JSON
        token = whole_number("A token id in logit_bias", token, 0, vocabulary_size - 1)
        biases[token] = number(f"logit_bias[{token}]", bias, -math.inf, 1e30)
    return biases
