"""The body of a request for a message."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gemmule.server import thinking
from gemmule.server.anthropic.content import Blocks, Message, plain_parts
from gemmule.server.generation_request import ChatPrompt
from gemmule.server.protocol import Body, Count, Items, TemplateOptions, Unsupported
from gemmule.server.sampling_params import HTTP_OPTIONS, MISSING_SAMPLERS, SamplingParams, with_options

# Claude Code addresses this to Anthropic's servers, as a first system block. It varies, and would spoil the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


class Tool(Body):
    type: str = "custom"
    name: str | None = None
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool = False
    defer_loading: bool = False  # the model sees it only once a result has referred to it

    @model_validator(mode="after")
    def _is_the_callers(self) -> Self:
        if self.type != "custom":
            raise ValueError(f"has the type {self.type!r:.60}, but gemmule calls only tools that have an input_schema")
        if not self.name:
            raise ValueError("needs the field name")
        return self

    def plain(self) -> dict[str, Any]:
        examples = (f"\nExample: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ())
        description = self.description + "".join(examples)
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("needs the field name")
        return self

    def plain(self) -> Any:
        return {"any": "required", "tool": {"name": self.name}}.get(self.type, self.type)


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None


class Format(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: Format | None = None

    unsupported: ClassVar[Unsupported] = {"task_budget": ()}


class ContextEdit(Body):
    type: str

    @model_validator(mode="after")
    def _is_done_anyway(self) -> Self:
        """No model here reads the thoughts of an earlier question again."""
        if not self.type.startswith("clear_thinking"):
            raise ValueError(f"has the type {self.type!r:.60}, which gemmule does not support. Shorten the history")
        return self


class ContextManagement(Body):
    edits: Items[ContextEdit] = Field(default_factory=list)


class CountRequest(Body):
    model: str | None = None
    messages: Annotated[Items[Message], Field(min_length=1)]
    system: Blocks = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("container", "mcp_servers", "compaction", "thread", "resumption"), ()
    )

    def chat(self) -> ChatPrompt:
        system = plain_parts([block for block in self.system if not (block.text or "").startswith(_BILLING_HEADER)])
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.plain()]
        loaded = {self.tool_choice.name}.union(*(message.referenced_tools() for message in self.messages))
        return ChatPrompt(
            messages,
            [tool.plain() for tool in self.tools if not tool.defer_loading or tool.name in loaded],
            self.tool_choice.plain(),
            False if self.tool_choice.disable_parallel_tool_use else None,
            self.thinking.type != "disabled" if self.thinking else None,
            variables=self.chat_template_kwargs.variables(),
            continues=None,
        )


@with_options({"stop_sequences" if each.name == "stop" else each.name: each for each in HTTP_OPTIONS})
class MessageRequest(CountRequest, SamplingParams):
    max_tokens: Count
    stream: bool = False
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the earlier place of output_config.format
    image_tokens: Count | None = None

    unsupported: ClassVar[Unsupported] = {**CountRequest.unsupported, **MISSING_SAMPLERS}

    @property
    def hides_thought(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        wanted = self.output_config.format or self.output_format
        stated = self.thinking.budget_tokens if self.thinking else None
        stated = sampling["thinking_budget"] if stated is None else stated
        return sampling | {
            "json_schema": wanted and wanted.json_schema,
            "thinking_budget": thinking.budget(stated, self.output_config.effort),
            "image_tokens": self.image_tokens,
        }
