"""OpenAI-style messages, checked and reduced to roles and text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmule.errors import PromptError, UnsupportedError

Messages = str | Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


def parse_messages(messages: Messages) -> list[Turn]:
    if isinstance(messages, str):
        return [Turn("user", messages)]
    if not isinstance(messages, Sequence) or not messages:
        raise PromptError("messages must be a string, or a list of at least one {'role': ..., 'content': ...}.")
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _turn(message: Any, where: str) -> Turn:
    if not isinstance(message, Mapping):
        raise PromptError(f"{where} must be a dict with 'role' and 'content', not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if role == "tool" or message.get("tool_calls"):
        raise UnsupportedError(f"{where} is a tool call or its result, which gemmule cannot render. Send it as text.")
    if not isinstance(role, str) or role not in _ROLES:
        raise PromptError(f"{where} has the role {role!r}. Use 'system', 'user' or 'assistant'.")
    if isinstance(content, list | tuple):
        content = "".join(_text_part(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise PromptError(f"{where}.content must be a string or a list of text parts, not {type(content).__name__}.")
    return Turn(_ROLES[role], content)


def _text_part(part: Any, where: str) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise UnsupportedError(f"{where} has type {kind!r}, but this model takes text only. Leave the part out.")
    raise PromptError(f"{where} must look like {{'type': 'text', 'text': '...'}}.")


def merge_neighbours(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that want the roles to alternate."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and merged[-1].role == turn.role:
            turn = Turn(turn.role, f"{merged.pop().content}\n\n{turn.content}")
        merged.append(turn)
    return merged


def without_system_role(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that have no system turn: its text goes before the user's."""
    merged = merge_neighbours([Turn("user", turn.content) if turn.role == "system" else turn for turn in turns])
    return merged if merged[0].role == "user" else [Turn("user", ""), *merged]
