"""Chat templates. They come with a model's files, so they run in a sandbox and within limits."""

import json
import operator
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ClassVar

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemmule.core.errors import ModelFileError, PromptError

MAX_SECONDS = 2.0
MAX_SOURCE_CHARACTERS = 1 << 20
MAX_TEXT_CHARACTERS = 1 << 26

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class TemplateRefusal(PromptError):
    """The template does not accept these messages."""


class ChatTemplate:
    """Renders as transformers does: the same whitespace rules, helpers and extensions."""

    def __init__(self, source: str, model: str) -> None:
        self._model = model
        try:
            if len(source) > MAX_SOURCE_CHARACTERS:
                raise SecurityError(f"it is longer than {MAX_SOURCE_CHARACTERS:,} characters")
            sandbox = _Sandbox()
            tree = sandbox.parse(source)
            for loop in list(tree.find_all(nodes.For)):
                loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
            tree.set_environment(sandbox)
            self._template = sandbox.from_string(tree)
        except Exception as error:
            raise self._broken(error) from error

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = _deadline.set(time.monotonic() + MAX_SECONDS)
        try:
            parts, size = [], 0
            for part in self._template.generate(variables):
                _check_size(size := size + len(part))
                parts.append(part)
            return "".join(parts)
        except TemplateRefusal as refusal:
            raise TemplateRefusal(f"The chat template of {self._model} refuses these messages: {refusal}") from None
        except Exception as error:
            raise self._broken(error) from error
        finally:
            _deadline.reset(deadline)

    def _broken(self, error: Exception) -> ModelFileError:
        return ModelFileError(
            f"The chat template of {self._model} cannot be used: {str(error) or type(error).__name__}. "
            "Correct it, or send a raw prompt (--raw, or generate() in Python)."
        )


def _check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")


def _check_size(size: float) -> None:
    if size > MAX_TEXT_CHARACTERS:
        raise SecurityError(f"it builds more than {MAX_TEXT_CHARACTERS:,} characters")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _refuse(message: object) -> None:
    raise TemplateRefusal(str(message))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    allowed = {name: options[name] for name in ("indent", "separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "+"})

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols", _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters.update(tojson=_to_json, _timed=_timed)
        self.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))

    def call(self, context: Context, callee: Any, /, *arguments: Any, **options: Any) -> Any:
        _check_time()
        return super().call(context, callee, *arguments, **options)

    def call_binop(self, context: Context, symbol: str, left: Any, right: Any) -> Any:
        numbers = [abs(side) for side in (left, right) if isinstance(side, int)]
        lengths = [len(side) for side in (left, right) if isinstance(side, str | list | tuple)]
        if len(numbers) == 2 and (max(numbers).bit_length() > 1024 or (symbol == "**" and right > 1024)):
            raise SecurityError("it computes an enormous number")
        _check_size(operator.mul(*numbers, *lengths) if symbol == "*" and numbers and lengths else sum(lengths))
        return super().call_binop(context, symbol, left, right)
