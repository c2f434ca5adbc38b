"""Values, declarations and calls as Gemma 4 writes them: like JSON, with bare keys and a token around strings."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gemmule.chat.messages import Mark, Part, ToolCall, Turn
from gemmule.chat.tool_syntax import choice_rule, new_call, with_tools_as_text
from gemmule.chat.tools import Tool, Toolbox

QUOTE, THINK = Mark('<|"|>'), Mark("<|think|>")
CALL, CALL_END = Mark("<|tool_call>"), Mark("<tool_call|>")
THOUGHT, THOUGHT_END = Mark("<|channel>"), Mark("<channel|>")
RESULT, RESULT_END = Mark("<|tool_response>"), Mark("<tool_response|>")
TOOL, TOOL_END = Mark("<|tool>"), Mark("<tool|>")
MARKS = (QUOTE, THINK, CALL, CALL_END, THOUGHT, THOUGHT_END, RESULT, RESULT_END, TOOL, TOOL_END)
TURN_END, THOUGHT_NAME = "<turn|>", "thought\n"

QUOTED = "\ud800"  # stands for QUOTE in a call's text. No decoded text holds a lone surrogate
BARE_KEY = r"[\w$][\w$.-]*"
MAX_NESTING = 200

_SCALAR = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|None|True|False", re.ASCII)
_STRING = re.compile(rf"""{QUOTED}([^{QUOTED}]*){QUOTED}|("(?:[^"\\]|\\.)*")|'([^']*)'""", re.DOTALL)
_KEY, _SPACE = re.compile(r"[^:,{}\[\]]+"), re.compile(r"\s*")
_PYTHON = {"None": "null", "True": "true", "False": "false"}


def written(value: Any) -> Iterator[Part]:
    if isinstance(value, str):
        yield from (QUOTE, value, QUOTE)
    elif isinstance(value, Mapping):
        yield "{"
        for index, key in enumerate(in_order(value)):
            yield from ("," if index else "", *written_key(key), ":", *written(value[key]))
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for index, item in enumerate(value):
            yield from ("," if index else "", *written(item))
        yield "]"
    else:
        yield json.dumps(value)


def in_order(keys: Mapping[str, Any]) -> list[str]:
    """As the model saw them in training."""
    return sorted(keys, key=str.lower)


def written_key(key: str) -> list[Part]:
    return [key] if re.fullmatch(BARE_KEY, key) else [QUOTE, key, QUOTE]


def arguments_of(call: ToolCall) -> Mapping[str, Any]:
    return call.arguments if isinstance(call.arguments, Mapping) else {"value": call.arguments}


def written_call(call: ToolCall) -> list[Part]:
    return [CALL, f"call:{call.name}", *written(arguments_of(call)), CALL_END]


def _declaration(tool: Tool) -> list[Part]:
    described = {"description": tool.description, "parameters": _with_capital_types(tool.parameters)}
    return [TOOL, f"declaration:{tool.name}", *written(described), TOOL_END]


def _with_capital_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_capital_types, schema))
    if not isinstance(schema, dict):
        return schema
    result = {key: value for key, value in schema.items() if value != [] or key != "required"}
    for key, value in list(result.items()):
        if key == "type":
            result[key] = [str(each).upper() for each in value] if isinstance(value, list) else str(value).upper()
        elif key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            result[key] = {name: _with_capital_types(child) for name, child in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties"):
            result[key] = _with_capital_types(value)
    return result


def with_tools_as_marks(turns: Sequence[Turn], toolbox: Toolbox | None) -> tuple[list[Turn], bool]:
    """Calls, their results and the text around them become one turn of the model's. Returns too if it goes on.

    The published templates do the same, but lose a message where a chat strays from the usual order.
    """
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    result: list[Turn] = []
    unanswered: list[str] = []
    goes_on = False
    for index, turn in enumerate(turns):
        if turn.role == "tool" and result and result[-1].role == "assistant" and (unanswered or goes_on):
            name = turn.answers or (unanswered[0] if unanswered else "unknown")
            unanswered = unanswered[1:]
            response = (RESULT, f"response:{name}", *written(turn.result or {"value": turn.text}), RESULT_END)
            result[-1] = Turn.of("assistant", *result[-1].parts, *response, *turn.attachments)
            goes_on = True
            continue
        if turn.role == "assistant":
            keeps_thought = turn.thinking and turn.calls and index > last_question
            thought: Sequence[Part] = (THOUGHT, THOUGHT_NAME, turn.thinking, "\n", THOUGHT_END) if keeps_thought else ()
            earlier = (
                (*result.pop().parts, "" if goes_on else "\n\n") if result and result[-1].role == turn.role else ()
            )
            calls = (part for call in turn.calls for part in written_call(call))
            result.append(Turn.of(turn.role, *earlier, *thought, *turn.parts, *calls))
        else:
            result += with_tools_as_text([turn], None)
        unanswered = [call.name for call in turn.calls]
        goes_on = False
    if toolbox:
        own = result.pop(0).parts if result[0].role == "system" else ()
        rule = ("\n\n" if own else "") + choice_rule(toolbox) if toolbox.required else ""
        declarations = (part for tool in toolbox.offered for part in _declaration(tool))
        result.insert(0, Turn.of("system", *own, rule, *declarations))
    return [replace(turn, parts=turn.parts or ("",)) for turn in result], goes_on


def read_call(text: str) -> dict[str, Any] | None:
    """From what lies between a call's two marks, in OpenAI's form. Plain quotes and Python's constants pass too."""
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    text = brace + rest
    try:
        arguments, end = _read(text, 0, 0)
    except ValueError:
        return None
    is_whole = end == len(text) and name.strip() and QUOTED not in name
    return new_call(name.strip(), arguments) if is_whole else None


def _skip(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _read(text: str, at: int, depth: int) -> tuple[str, int]:
    """One value as JSON text, and where the next thing starts. Numbers keep their digits."""
    at = _skip(text, at)
    found = _STRING.match(text, at)
    if found:
        string = json.loads(found[2], strict=False) if found[2] else found[1] or found[3] or ""
        spelled = json.dumps(string.replace(QUOTED, QUOTE.piece), ensure_ascii=False)
        return spelled.encode(errors="backslashreplace").decode(), _skip(text, found.end())
    found = _SCALAR.match(text, at)
    if found:
        return _PYTHON.get(found[0], found[0]), _skip(text, found.end())
    opening = text[at : at + 1]
    if opening not in ("{", "[") or depth > MAX_NESTING:
        raise ValueError
    closing = "}" if opening == "{" else "]"
    items = []
    at = _skip(text, at + 1)
    while not text.startswith(closing, at):
        key = ""
        if opening == "{":
            key, at = _read_key(text, at)
        value, at = _read(text, at, depth + 1)
        items.append(key + value)
        if not text.startswith((",", closing), at):
            raise ValueError
        at = _skip(text, at + text.startswith(",", at))
    return opening + ", ".join(items) + closing, _skip(text, at + 1)


def _read_key(text: str, at: int) -> tuple[str, int]:
    bare = _KEY.match(text, at)
    if _STRING.match(text, at):
        key, at = _read(text, at, 0)
    elif bare and QUOTED not in bare[0]:
        key = json.dumps(bare[0].strip(), ensure_ascii=False)
        at = bare.end()
    else:
        raise ValueError
    if not text.startswith(":", at):
        raise ValueError
    return f"{key}: ", at + 1
