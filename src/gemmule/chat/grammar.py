"""Constrained decoding: which tokens may come next, under a JSON schema or a choice of tools. llguidance parses."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from gemmule.chat.grammar_trial import LIMITS, faults
from gemmule.chat.schemas import Schema, closed
from gemmule.chat.tool_syntax import call_rules
from gemmule.chat.tools import Tool, Toolbox
from gemmule.core.errors import OptionError
from gemmule.tokenizer.base import Tokenizer

# Unbounded, a model may write white space until its context is full.
WHITE_SPACE = r"\x20|\n[\x20\t]{0,32}"


class Grammar:
    """One reply's progress through its rules."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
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

    def grammar(self, schema: Schema | None, toolbox: Toolbox | None) -> Grammar:
        answer = None if schema is None else self.json_rule(schema)
        if toolbox is None:
            rules = f"start: {answer}"
        else:
            start = "calls" if toolbox.required else f"calls | {answer or 'talk'}"
            may_talk = not (toolbox.required or answer)
            rules = f"start: {start}\n" + call_rules(toolbox, _argument_rules(toolbox.allowed), may_talk)
        return self.start(rules)

    @staticmethod
    def json_rule(schema: Schema) -> str:
        return _rules([("json_schema", schema, True)])[0]

    @staticmethod
    def check_tools(rules: str) -> None:
        """For a family's own Lark rules, with text in place of token ids."""
        (fault,) = faults((rules,))
        if fault:
            raise OptionError(f"The tools' parameters cannot be enforced: {_cause(fault)}. Correct or simplify them.")

    def start(self, rules: str) -> Grammar:
        grammar = Grammar(LLMatcher(self._tokenizer, rules, log_level=0, limits=LIMITS), self._size)
        grammar.allowed()  # so that a refusal comes before any work
        return grammar


def _argument_rules(tools: Sequence[Tool]) -> list[str]:
    rules = _rules([(f"The parameters of the tool {tool.name}", tool.parameters, tool.strict) for tool in tools])
    return [rule if tool.takes_arguments else '"{}"' for tool, rule in zip(tools, rules, strict=True)]


def _rules(schemas: Sequence[tuple[str, Schema, bool]]) -> list[str]:
    """For (name, schema, strict). Unless strict, keywords that cannot be enforced are left to the model."""
    attempts = [
        "%json " + json.dumps(attempt | {"x-guidance": {"whitespace_pattern": WHITE_SPACE, "lenient": not strict}})
        for _, schema, strict in schemas
        for attempt in (closed(schema), schema)
    ]
    distinct = list(dict.fromkeys(attempts))
    fault = dict(zip(distinct, faults(tuple(f"start: {rule}" for rule in distinct)), strict=True))
    rules = [as_given if fault[tight] else tight for tight, as_given in zip(attempts[::2], attempts[1::2], strict=True)]
    for (name, _, _), rule in zip(schemas, rules, strict=True):
        if fault[rule]:
            raise OptionError(f"{name} cannot be enforced: {_cause(fault[rule])}. Correct or simplify the schema.")
    return rules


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
