"""Messages and their blocks, as OpenAI-style messages."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from gemmule.server.generation_request import in_paragraphs
from gemmule.server.protocol import Body, Image, Items, as_parts

# By a block's type, the fields that it needs.
_NEEDS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("content",),
    "search_result": ("content",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "thinking": (),
    "redacted_thinking": (),
}
_OF_ROLE = {"tool_use": "assistant", "thinking": "assistant", "redacted_thinking": "assistant", "tool_result": "user"}
_SIGNATURE = "gemmule:"


def signature(hidden_thought: str) -> str:
    """Clients send it back unread, so it can carry a thought that they asked not to see."""
    return _SIGNATURE + base64.b64encode(hidden_thought.encode()).decode()


class Picture(Body):
    data: Image


class Block(Body):
    type: str
    text: str | None = None
    source: Picture | None = None
    title: str | None = None
    context: str | None = None
    citations: Any = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "Blocks | None" = None
    is_error: bool = False
    status: Literal["completed", "failed"] | None = None
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="before")
    @classmethod
    def _with_source_read(cls, given: Any) -> Any:
        """Only an image keeps its source."""
        match given:
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:  # which must be a data URL
                return given | {"source": {"data": url}}
            case {"type": "image", "source": {"type": "file"}}:
                raise ValueError("needs a source of type base64. The server has no files")
            case {"type": "search_result", "source": source}:
                return given | {"source": None, "context": source}
            case {"type": "document", "source": {"type": "text", "data": content} | {"content": content}}:
                return given | {"source": None, "content": content}
            case {"type": "document"}:
                raise ValueError("is a document whose source is not text. Send a PDF as its text, or as images")
        return given

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type not in _NEEDS:
            raise ValueError(f"has the type {self.type!r:.60}, but gemmule takes these: {', '.join(_NEEDS)}")
        for needed in _NEEDS[self.type]:
            if getattr(self, needed) is None:
                raise ValueError(f"needs the field {needed}")
        if isinstance(self.citations, dict) and self.citations.get("enabled"):
            raise ValueError("asks for citations, which gemmule does not support")
        for inner in self.content or ():
            if inner.type in _OF_ROLE:
                raise ValueError(f"cannot hold a block of type {inner.type}")
        return self

    def parts(self) -> Iterator[dict[str, Any]]:
        """What the model reads of it as a message's content."""
        texts: Sequence[Any] = ()
        match self.type:
            case "image" if self.source:
                yield {"type": "image", "image": self.source.data}
            case "text":
                texts = [self.text]
            case "document" | "search_result":
                texts = [self.title, self.context]
            case "tool_reference":
                texts = [f"You can now call {self.tool_name}."]
            case "tool_result" if self.is_error or self.status == "failed":
                texts = ["Error: "]
        yield from ({"type": "text", "text": text} for text in texts if text)
        for inner in self.content or ():
            yield from inner.parts()

    def thought(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNATURE):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNATURE)).decode()
        except ValueError:
            return ""


Blocks = Annotated[Items[Block], BeforeValidator(as_parts, json_schema_input_type=str | list[Block])]
Block.model_rebuild()


def plain_parts(blocks: Sequence[Block]) -> list[dict[str, Any]]:
    return in_paragraphs([part for block in blocks for part in block.parts()])


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> Self:
        for block in self.content:
            if _OF_ROLE.get(block.type, self.role) != self.role:
                raise ValueError(f"has a {block.type} block, which belongs in a message of the {_OF_ROLE[block.type]}")
        return self

    def plain(self) -> Iterator[dict[str, Any]]:
        """Each result is a message of its own, and follows the calls at once."""
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": plain_parts([result])}
        parts = plain_parts([block for block in self.content if block.type != "tool_result"])
        calls = [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in self.content
            if block.type == "tool_use"
        ]
        if parts or not results:
            thinking = "".join(block.thought() for block in self.content if block.type == "thinking")
            yield {"role": self.role, "content": parts, "tool_calls": calls, "thinking": thinking}

    def referenced_tools(self) -> set[str | None]:
        blocks = (each for block in self.content for each in (block, *(block.content or ())))
        return {block.tool_name for block in blocks if block.type == "tool_reference"}
