"""Constrained decoding: which tokens may come next, under a schema, a grammar or tools. llguidance parses."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gemmule.chat.grammar_trial import LIMITS, Fatal, faults
from gemmule.chat.notations import as_lark, nested, regex_terminal
from gemmule.chat.relaxing import ever_looser, for_answer, is_lenient, without_hints
from gemmule.chat.schemas import Schema, closed, plain_schema
from gemmule.chat.tool_syntax import FREEFORM_END, call_rules
from gemmule.chat.tools import Freeform, Tool, Toolbox
from gemmule.core.errors import OptionError, PromptError
from gemmule.core.sampling import Sampling
from gemmule.tokenizer.base import Tokenizer

# Unbounded, a model may write white space until its context is full.
WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"
MAX_FATAL_TRIALS = 2  # for one request's tools


class Grammar:
    """One reply's progress through its rules."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, size: int) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._size = size

    def allowed(self) -> NDArray[np.intp]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.flatnonzero(np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_))

    def advance(self, token: int) -> bool:
        """Returns whether the reply is complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def begin_with(self, text: str) -> None:
        """The start of the reply, which the caller has written."""
        if not self._matcher.consume_tokens(self._tokenizer.tokenize_str(text)):
            raise PromptError("The message to be continued does not begin as the schema, regex or grammar demands.")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise OptionError(f"The schema cannot be enforced: {_cause(self._matcher.get_error())}. Simplify it.")


class Grammars:
    """Makes grammars for one model. Its index of the vocabulary takes a while to build."""

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], end_tokens: frozenset[int], size: int) -> None:
        ends = sorted(token for token in end_tokens if token < size) or [size]  # the spare id, which never comes
        vocabulary = _Vocabulary(tokenizer, hidden, size, ends[0])
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)
        self._size = size

    def grammar(self, answer: str | None, toolbox: Toolbox | None) -> Grammar:
        """`answer` is from `answer_rule`."""
        if toolbox is None:
            return self.start(f"start: {answer}")
        start = "calls" if toolbox.required else f"calls | {answer or 'talk'}"
        may_talk = not (toolbox.required or answer)
        written = tool_rules(toolbox.allowed, _argument_rules, lambda name, rules: f"start: {name}\n{rules}")
        calls = call_rules(toolbox, list(written), may_talk)
        return self.start("\n".join([f"start: {start}", calls, *written.values()]))

    @staticmethod
    def check_tools(rules: str) -> None:
        """For a family's own Lark rules, with text in place of token ids."""
        (fault,) = faults((rules,))
        if fault:
            raise OptionError(f"The tools' parameters cannot be enforced: {_cause(fault)}. Correct or simplify them.")

    def start(self, rules: str) -> Grammar:
        grammar = Grammar(LLMatcher(self._tokenizer, rules, log_level=0, limits=LIMITS), self._tokenizer, self._size)
        grammar.allowed()  # so that a refusal comes before any work
        return grammar


def answer_rule(sampling: Sampling) -> str:
    """The body of a Lark rule, for the one of json_schema, regex and grammar that is set."""
    names = [name for name in ("json_schema", "regex", "grammar") if getattr(sampling, name) is not None]
    if len(names) > 1:
        raise OptionError(f"{names[0]} and {names[1]} both shape the answer. Give one of them.")
    if sampling.grammar is not None:
        return _checked_lark("grammar", as_lark(sampling.grammar))
    if sampling.regex is not None:
        return _checked_lark("regex", f"start: {regex_terminal(sampling.regex)}")
    schema = for_answer(plain_schema(sampling.json_schema, "json_schema"))
    rules = _json_rules(schema)
    for rule, fault in zip(rules, faults(tuple(f"start: {rule}" for rule in rules)), strict=True):
        if not fault:
            return rule
    raise _refusal("json_schema", fault)


def tool_rules(
    tools: Sequence[Tool], write: Callable[[Tool, Schema, str], Iterable[str]], as_grammar: Callable[[str, str], str]
) -> dict[str, str]:
    """For each tool, a rule's name, and the tightest lines that define it and compile.

    `write(tool, parameters, name)` offers lines, or raises an OptionError. `as_grammar(name, lines)` makes them whole.
    """
    offers = {f"t{index}": _offers(tool, f"t{index}", write) for index, tool in enumerate(tools)}
    rules = {name: next(each) for name, each in offers.items()}
    failing = dict(zip(offers, tools, strict=True))
    fatal_trials = 0
    while failing:
        found = faults(tuple(as_grammar(name, rules[name]) for name in failing))
        for (name, tool), fault in zip(list(failing.items()), found, strict=True):
            if not fault:
                del failing[name]
                continue
            is_fatal = isinstance(fault, Fatal)
            fatal_trials += is_fatal
            # Each such trial may take seconds, so the loosest rules come next.
            rules[name] = ["", *offers[name]][-1] if is_fatal else next(offers[name], "")
            if not rules[name] or fatal_trials > MAX_FATAL_TRIALS:
                raise _refusal(f"The {'format' if tool.freeform else 'parameters'} of the tool {tool.name}", fault)
            if is_fatal:  # the tools after it have not been tried
                break
    return rules


def _offers(tool: Tool, name: str, write: Callable[[Tool, Schema, str], Iterable[str]]) -> Iterator[str]:
    for parameters in [without_hints(tool.parameters)] if tool.strict else ever_looser(tool.parameters):
        try:
            yield from write(tool, parameters, name)
        except OptionError:
            if tool.strict:
                raise


def input_rule(tool: str, freeform: Freeform) -> str:
    """The body of a Lark rule for a custom tool's input. Unless that has a Lark grammar, it is one terminal."""
    if freeform.syntax == "lark":
        return _checked_lark(f"The format of the tool {tool}", freeform.definition)
    return regex_terminal(freeform.definition if freeform.syntax == "regex" else "(?s:.*)")


def _argument_rules(tool: Tool, parameters: Schema, name: str) -> list[str]:
    if tool.freeform:
        lazy = "" if tool.freeform.syntax == "lark" else "[lazy]"  # or the input would swallow its own end
        return [f"{name}{lazy}: {input_rule(tool.name, tool.freeform)} {json.dumps(FREEFORM_END)}"]
    return [f"{name}: {rule}" for rule in (_json_rules(parameters) if tool.takes_arguments else ['"{}"'])]


def _json_rules(schema: Schema) -> list[str]:
    """The tighter one first."""
    options = {"x-guidance": {"whitespace_pattern": WHITE_SPACE, "lenient": is_lenient(schema)}}
    return list(dict.fromkeys("%json " + json.dumps(each | options) for each in (closed(schema), schema)))


def _checked_lark(name: str, lark: str) -> str:
    """It is tried alone, so that it cannot close the braces that it goes into."""
    (fault,) = faults((lark,))
    if fault:
        raise _refusal(name, fault)
    return nested(lark)


def _refusal(name: str, fault: str) -> OptionError:
    return OptionError(f"{name} cannot be enforced: {_cause(fault)}. Correct or simplify it.")


def _cause(message: str) -> str:
    """Without the grammar's own text, which the message goes on to quote."""
    cause = re.split(r"\n +\d+ \|", message)[0].split("): ", 1)[-1].removeprefix("failed to compile JSON schema: ")
    return " ".join(cause.split())[:300]


class _Vocabulary:
    """What llguidance's TokenizerWrapper reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int], size: int, end_token: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_token
        self._texts = [b"" if token in hidden else tokenizer.token_bytes(token) for token in range(size)] + [b""]
        self.special_token_ids = [token for token, text in enumerate(self._texts) if not text]
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(self._texts)]
        self._bytes = {text[0]: token for token, text in enumerate(self._texts) if len(text) == 1}

    def __call__(self, text: Any) -> Sequence[int]:
        """Tokens for text that the grammar forces. They must spell exactly that, with no space before it."""
        data = text if isinstance(text, bytes) else text.encode()
        tokens = self._tokenizer.encode_ordinary(data.decode(errors="replace"))
        if b"".join(self._texts[token] for token in tokens if token < len(self._texts)) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]
