"""The items that a response is given and gives, and the chat that they make."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from pydantic import model_validator

from gemmule.server.generation_request import message
from gemmule.server.openai.messages import Content, plain_parts
from gemmule.server.openai.response_tools import full_name
from gemmule.server.protocol import Body

OVERHEAD_BYTES = 1024  # of the objects around an item's or a part's content

_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments"),
    "function_call_output": ("output",),
    "custom_tool_call": ("name", "input"),
    "custom_tool_call_output": ("output",),
    "item_reference": ("id",),
}


class InputItem(Body):
    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None

    @model_validator(mode="before")
    @classmethod
    def _in_plain_form(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.keys() == {"id"}:
            return given | {"type": "item_reference"}
        if not isinstance(given, dict) or given.get("type") != "reasoning":
            return given
        content = given.get("content")
        parts = content if isinstance(content, list) else []
        texts = (part.get("text") for part in parts if isinstance(part, dict))
        thought = "".join(text for text in texts if isinstance(text, str))
        return {"type": "reasoning", "id": given.get("id"), "content": thought}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for needed in _NEEDS.get(self.type, ()):
            if getattr(self, needed) is None:
                raise ValueError(f"needs the field {needed}")
        return self

    def as_call(self) -> dict[str, Any]:
        name = full_name(self.namespace, self.name or "")
        if self.type == "custom_tool_call":
            return {"id": self.call_id, "custom": {"name": name, "input": self.input}}
        return {"id": self.call_id, "function": {"name": name, "arguments": self.arguments}}


def byte_size(value: Any) -> int:
    """Of items, roughly as they lie in memory."""
    if isinstance(value, Body):
        return OVERHEAD_BYTES + byte_size(vars(value).values())
    if isinstance(value, str | bytes):
        return sys.getsizeof(value)
    return sum(map(byte_size, value)) if isinstance(value, Iterable) else 0


def as_messages(items: Sequence[InputItem]) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    thought = ""
    for item in items:
        if item.type == "reasoning":
            thought = "".join(part.text or "" for part in item.content or ())
        elif item.type == "message":
            messages.append({"role": item.role, "content": plain_parts(item.content)})
        elif item.type.endswith("_output"):
            messages.append({"role": "tool", "content": plain_parts(item.output), "tool_call_id": item.call_id})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(message("assistant", ""))
            messages[-1].setdefault("tool_calls", []).append(item.as_call())
            messages[-1].setdefault("thinking", thought)
            thought = ""
    return messages
