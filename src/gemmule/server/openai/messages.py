"""The content of a message, in the spellings of chats and of responses."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from gemmule.server.generation_request import in_paragraphs
from gemmule.server.protocol import Body, Image, Items, Sound, Translatable, Video, as_parts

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


Content = Annotated[Items[Part], BeforeValidator(as_parts, json_schema_input_type=str | list[Part])]


def plain_parts(content: list[Part] | None) -> list[dict[str, Any]]:
    return in_paragraphs([part.plain() for part in content or ()])
