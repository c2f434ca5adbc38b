"""OpenAI-style messages, checked and reduced to roles, text and images."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gemmule.core.errors import PromptError, UnsupportedError

Messages = str | Sequence[Mapping[str, Any]]

LANGUAGE_KEYS = ("source_lang_code", "target_lang_code")  # of a part or a message that is to be translated

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "model": "assistant", "function": "tool"}


@dataclass(frozen=True, eq=False)
class Attachment:
    image: Any


@dataclass(frozen=True)
class Mark:
    """A control token that gemmule itself puts into a message. A caller's text never becomes one."""

    piece: str


Part = str | Attachment | Mark


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # JSON values; text, if it was not JSON


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    calls: tuple[ToolCall, ...] = ()
    answers: str | None = None  # the function whose result a tool turn holds
    thinking: str = ""
    result: Mapping[str, Any] | None = None  # of a tool turn that was given as an object; its text is that in JSON
    languages: Mapping[str, Any] = field(default_factory=dict)  # by LANGUAGE_KEYS

    @staticmethod
    def of(role: str, *parts: Part) -> "Turn":
        """Neighbouring texts are joined, so that no marker can hide across a seam."""
        joined: list[Part] = []
        for part in parts:
            if isinstance(part, str) and joined and isinstance(joined[-1], str):
                joined[-1] += part
            else:
                joined.append(part)
        return Turn(role, tuple(joined))

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[Any]:
        return [part.image for part in self.parts if isinstance(part, Attachment)]

    def as_message(self) -> dict[str, Any]:
        parts = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part.image}
            for part in self.parts
            if not isinstance(part, Mark)
        ]
        return {"role": self.role, "content": parts if self.images else self.text}


def parse_messages(messages: Messages, images: Iterable[Any] = ()) -> list[Turn]:
    """`images` go before the text of the last user message."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise PromptError("messages must be a string, or a list of at least one {'role': ..., 'content': ...}.")
    called: dict[str, str] = {}
    turns = [turn for index, message in enumerate(messages) for turn in _turns(message, f"messages[{index}]", called)]
    if attachments := [Attachment(image) for image in images]:
        if not (asked := [index for index, turn in enumerate(turns) if turn.role == "user"]):
            raise PromptError("There is no user message for the images to go with. Add one.")
        turns[asked[-1]] = replace(turns[asked[-1]], parts=(*attachments, *turns[asked[-1]].parts))
    return turns


def image_list(images: Any) -> list[Any]:
    """A lone image counts as a list of one."""
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def _turns(message: Any, where: str, called: dict[str, str]) -> list[Turn]:
    """transformers' templates take a tool's result as an object, or several as {'name': ..., 'response': ...}."""
    match message:
        case {"role": "tool", "content": dict() as only}:
            results = [only]
        case {"role": "tool", "content": [{"name": _, "response": _}, *_] as listed}:
            results = list(listed)
        case _:
            return [_turn(message, where, called)]
    turns = []
    for result in results:
        is_named = isinstance(result, Mapping) and result.keys() == {"name", "response"}
        value = result["response"] if is_named else result
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            raise PromptError(f"{where}.content must be text, or hold JSON values alone.") from None
        named = {"tool_name": result["name"]} if is_named else {}
        turn = _turn({**message, **named, "content": text}, where, called)
        turns.append(replace(turn, result=json.loads(text) if isinstance(value, dict) else None))
    return turns


def _languages(holders: Sequence[Mapping[str, Any]], where: str) -> dict[str, Any]:
    languages: dict[str, Any] = {}
    for key, code in ((key, holder.get(key)) for holder in holders for key in LANGUAGE_KEYS):
        if code is not None and languages.setdefault(key, code) != code:
            raise PromptError(f"{where} has more than one {key}. Give each pair of languages its own message.")
    return languages


def _turn(message: Any, where: str, called: dict[str, str]) -> Turn:
    """`called` gathers the names of the functions by the ids of their calls."""
    if hasattr(message, "model_dump"):  # as the official clients return them
        message = message.model_dump()
    if not isinstance(message, Mapping):
        raise PromptError(f"{where} must be a dict with 'role' and 'content', not {type(message).__name__}.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise PromptError(f"{where} has the role {role!r}. Use 'system', 'user', 'assistant' or 'tool'.")
    parts: list[Part] = [Attachment(image) for image in image_list(message.get("images"))]  # as Ollama has them
    if not isinstance(listed := message.get("tool_calls") or [], list | tuple):
        raise PromptError(f"{where}.tool_calls must be a list.")
    listed = [*listed, *([{"function": legacy}] if (legacy := message.get("function_call")) else [])]
    calls = tuple(_call(call, f"{where}.tool_calls[{index}]", called) for index, call in enumerate(listed))
    if isinstance(content, list | tuple):
        parts += [_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
    elif isinstance(content, str):
        parts.append(content)
    elif content is not None or not (parts or _ROLES[role] in ("assistant", "tool")):
        raise PromptError(f"{where}.content must be a string or a list of parts, not {type(content).__name__}.")
    if message.get("audio") or message.get("audios") or message.get("videos"):
        raise UnsupportedError(f"{where} has audio or video, but gemmule takes text and images only. Leave it out.")
    if isinstance(refusal := message.get("refusal"), str):
        parts.append(refusal)
    name = message.get("tool_name") or message.get("name") or called.get(str(message.get("tool_call_id")))
    thoughts = (message.get(key) for key in ("thinking", "reasoning_content", "reasoning"))
    thinking, answers = (
        next((each for each in thoughts if isinstance(each, str)), ""),
        name if isinstance(name, str) else None,
    )
    languages = _languages([message, *(content if isinstance(content, list | tuple) else ())], where)
    return replace(Turn.of(_ROLES[role], *parts), calls=calls, answers=answers, thinking=thinking, languages=languages)


def _call(call: Any, where: str, called: dict[str, str]) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function} | {"custom": {"name": str(name)} as function}:
            called[str(call.get("id"))] = name
            arguments = function.get("arguments") or function.get("input") or {}
            try:
                return ToolCall(name, json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments)))
            except (TypeError, ValueError, RecursionError):
                if isinstance(arguments, str):
                    return ToolCall(name, arguments)
    raise PromptError(f"{where} must look like {{'function': {{'name': ..., 'arguments': ...}}}}, with JSON arguments.")


def _part(part: Any, where: str) -> Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": image} | image}:
            return Attachment(image)
        case {"type": "image", "image": image} | {"type": "image", "url": image} | {"type": "image", "path": image}:
            return Attachment(image)
        case {"type": str(kind)} if kind not in ("text", "refusal", "image", "image_url"):
            raise UnsupportedError(
                f"{where} has type {kind!r}, but gemmule takes text and images, and no audio or video. Leave it out."
            )
    raise PromptError(f"{where} must look like {{'type': 'text', 'text': ...}} or {{'type': 'image', 'image': ...}}.")


def merge_neighbours(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that want the roles to alternate."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and merged[-1].role == turn.role:
            turn = Turn.of(turn.role, *merged.pop().parts, "\n\n", *turn.parts)
        merged.append(turn)
    return merged


def without_system_role(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that have no system turn: its text goes before the user's."""
    merged = merge_neighbours([Turn("user", turn.parts) if turn.role == "system" else turn for turn in turns])
    return merged if merged[0].role == "user" else [Turn.of("user", ""), *merged]


def as_one_message(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that would drop a message: a transcript, in the one turn that any of them takes."""
    return [Turn.of("user", *(part for turn in turns for part in (f"{turn.role}: ", *turn.parts, "\n\n")))]
