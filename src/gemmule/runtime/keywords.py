"""The keywords that several of `Model`'s calls share, for editors and type checkers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from gemmule.core.options.sampling import SamplingOptions
from gemmule.runtime.inputs import Files


class _Media(TypedDict, total=False):
    images: Sequence[Any]
    audio: Sequence[Any]
    videos: Sequence[Any]


class ReplyOptions(SamplingOptions, total=False):
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    truncate: bool
    image_tokens: int | None


class ChatOptions(ReplyOptions, total=False):
    tools: Sequence[Any] | None
    continue_final_message: bool


class ChatKeywords(ChatOptions, _Media, total=False):
    """All of `Model.chat`'s."""


class ToolLoopKeywords(ReplyOptions, _Media, total=False):
    """All of `Model.run_tools`'s."""


class GenerateKeywords(SamplingOptions, _Media, total=False):
    """All of `Model.generate`'s."""

    suffix: str | None
    files: Files
    image_tokens: int | None
