"""Tool calls for models that have no syntax of their own: described in the prompt, and written as tagged JSON."""

import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from gemmule.chat.messages import ToolCall, Turn
from gemmule.chat.tools import Tool, Toolbox

# The prompt asks for the first pair. A model that is used to code fences may write the second instead.
FENCES = {"<tool_call>": "</tool_call>", "```tool_call": "```"}
TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_HEAD = re.compile(rf'\s*(?:{"|".join(FENCES)})\s*\{{\s*"name": ("[^"]*"),\s*"arguments": ')
_TAIL = re.compile(rf"\s*\}}\s*(?:{'|'.join(FENCES.values())})")
_INSTRUCTIONS = """\
You can call these functions:
{functions}

To call one, reply in exactly this form:
<tool_call>
{{"name": "function name", "arguments": {{"parameter name": "value"}}}}
</tool_call>
The result will come back in a <tool_response>. {rule}"""


def with_tools_as_text(turns: Sequence[Turn], toolbox: Toolbox | None) -> list[Turn]:
    """The functions go into the system message, calls into the assistant's text, and results into user messages."""
    written = [_as_text(turn) for turn in turns]
    if toolbox is None:
        return written
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(map(_described, toolbox.offered)), rule=choice_rule(toolbox)
    )
    if written[0].role != "system":
        return [Turn.of("system", instructions), *written]
    return [Turn.of("system", *written[0].parts, "\n\n", instructions), *written[1:]]


def choice_rule(toolbox: Toolbox) -> str:
    names = "" if toolbox.allowed == toolbox.offered else " or ".join(tool.name for tool in toolbox.allowed)
    return f"You must call {names or 'a function'} now." if toolbox.required else "If none is needed, just answer."


def new_call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _json(value: Any) -> str:
    """Written so that nothing in it can pass for one of the tags around it."""
    return re.sub(r"<(?=/?tool_)", r"\\u003c", json.dumps(value, ensure_ascii=False))


def _described(tool: Tool) -> str:
    return _json({"name": tool.name, "description": tool.description, "parameters": tool.parameters})


def written_call(call: ToolCall) -> str:
    return f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def _as_text(turn: Turn) -> Turn:
    if turn.role == "tool":
        result = _json({"name": turn.answers, "content": turn.text} if turn.answers else {"content": turn.text})
        return Turn.of("user", f"<tool_response>\n{result}\n</tool_response>", *turn.attachments)
    if not turn.calls:
        return turn
    gap = "\n" if turn.text and not turn.text.endswith("\n") else ""
    return Turn.of(turn.role, *turn.parts, gap + "\n".join(map(written_call, turn.calls)))


def call_rules(toolbox: Toolbox, argument_rules: Sequence[str], may_talk: bool) -> str:
    """Lark rules for `calls`. With `may_talk`, text may come before them, or `talk` instead of them."""
    lines = [
        f"calls: first (GAP? another){{0,{toolbox.most_calls - 1}}}" if toolbox.most_calls > 1 else "calls: first",
        "first: " + " | ".join(f'open{i} body "{close}"' for i, close in enumerate(FENCES.values())),
        "another: " + " | ".join(f'"{opening}" body "{close}"' for opening, close in FENCES.items()),
        *(f'open{i}[lazy]: {"TEXT" if may_talk else ""} "{opening}"' for i, opening in enumerate(FENCES)),
        r'body: GAP? "{" GAP? "\"name\": " function GAP? "}" GAP?',
        "function: " + " | ".join(f"function{i}" for i in range(len(toolbox.allowed))),
        "talk: TEXT",
        r"TEXT: /(?s:.*)/",
        r"GAP: /\n {0,8}| /",
    ]
    for index, tool in enumerate(toolbox.allowed):
        name = json.dumps(f'"{tool.name}",', ensure_ascii=False)
        lines.append(rf'function{index}: {name} GAP "\"arguments\": " {argument_rules[index]}')
    return "\n".join(lines)


def read_calls(text: str) -> tuple[list[dict[str, Any]], str]:
    """The whole calls that a text starts with, as OpenAI writes them, and what is left."""
    calls = []
    at = 0
    scanner = json.JSONDecoder(parse_int=str, parse_float=str)  # only where the value ends matters
    while head := _HEAD.match(text, at):
        try:
            _, end = scanner.raw_decode(text, head.end())
        except (ValueError, RecursionError):
            break
        tail = _TAIL.match(text, end)
        if not tail:
            break
        calls.append(new_call(json.loads(head[1]), text[head.end() : end]))
        at = tail.end()
    return calls, text[at:] if text[at:].strip() else ""
