"""The content of a message, in the spellings of chats and of responses."""

from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from gemmule.server.protocol import Body, Image, Items, Sound, Translatable, Video

_FIELD_OF_TYPE = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "image_url": "image_url",
    "input_image": "image_url",
    "input_audio": "input_audio",
    "audio_url": "audio_url",
    "video_url": "video_url",
    "input_video": "video_url",
}


class ImageUrl(Body):
    url: Image


class AudioUrl(Body):
    url: Sound


class VideoUrl(Body):
    url: Video


class InputAudio(Body):
    data: Sound  # its content tells its format


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class Part(Translatable):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[ImageUrl, BeforeValidator(_as_object, json_schema_input_type=ImageUrl | str)] | None = None
    audio_url: Annotated[AudioUrl, BeforeValidator(_as_object, json_schema_input_type=AudioUrl | str)] | None = None
    video_url: Annotated[VideoUrl, BeforeValidator(_as_object, json_schema_input_type=VideoUrl | str)] | None = None
    input_audio: InputAudio | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        needed = _FIELD_OF_TYPE.get(self.type)
        if not needed:
            raise ValueError(f"has the type {self.type!r:.60}, but gemmule takes text, images, audio and video")
        if getattr(self, needed) is None:
            raise ValueError(f"needs the field {needed}")
        return self

    def plain(self) -> dict[str, Any]:
        field = _FIELD_OF_TYPE[self.type]
        value = getattr(self, field)
        if field == "input_audio":
            return {"type": "audio", "audio": value.data}
        if field.endswith("_url"):
            kind = field.removesuffix("_url")
            return {"type": kind, kind: value.url, **self.languages()}
        return {"type": "text", "text": value, **self.languages()}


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
