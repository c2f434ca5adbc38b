"""The content of a message, in the spellings of chats and of responses."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from gemmule.server.protocol import Body, Image, Items, Translatable

_FIELD_OF_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "image_url": "image_url",
    "input_image": "image_url",
}


class ImageUrl(Body):
    url: Image


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class Part(Translatable):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(_as_object, json_schema_input_type=ImageUrl | str)] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = _FIELD_OF_TYPE.get(self.type)
        if not needed:
            raise ValueError(
                f"has the type {self.type!r:.60}, but gemmule takes text and images only, no audio or video"
            )
        if getattr(self, needed) is None:
            raise ValueError(f"needs the field {needed}")
        return self

    def plain(self) -> dict[str, Any]:
        if self.image_url and "image" in self.type:
            return {"type": "image", "image": self.image_url.url, **self.languages()}
        return {"type": "text", "text": self.refusal if self.type == "refusal" else self.text, **self.languages()}


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


def plain_parts(content: list[Part] | None) -> list[dict[str, Any]]:
    """Text parts that follow each other are separate paragraphs, unless they bring their own white space."""
    parts = [part.plain() for part in content or ()]
    for before, after in pairwise(parts):
        if before.get("text", "")[-1:].strip() and after.get("text", "")[:1].strip():
            before["text"] += "\n"
    return parts
