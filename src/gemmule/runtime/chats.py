"""From a chat's options, checked once, to a request for each conversation."""

from collections.abc import Mapping, Sequence
from typing import Any

from gemmule.chat.messages import Attachment, Messages, Turn, parse_messages, split_final
from gemmule.chat.tools import parse_tools
from gemmule.chat.variables import parse_variables
from gemmule.core.notices import notices
from gemmule.runtime.requests import Generation
from gemmule.runtime.runner import Runner, answer_rule
from gemmule.runtime.truncation import truncated


class Chats:
    def __init__(self, model: Runner, options: Mapping[str, Any]) -> None:
        """`options` are `ChatOptions`."""
        rest = dict(options)
        tools = [rest.pop(name, None) for name in ("tools", "tool_choice", "parallel_tool_calls")]
        variables = [rest.pop(name, None) for name in ("chat_template_kwargs", "thinking")]
        image_tokens = rest.pop("image_tokens", None)
        self._model = model
        self._goes_on = rest.pop("continue_final_message", False)
        # Any other model reads the last question alone.
        self._truncates = rest.pop("truncate", False) and "chat" in model.capabilities
        self._sampling = model._sampling(rest)
        self._toolbox = parse_tools(*tools)
        self._variables = parse_variables(*variables)
        self._reader = model._reader.within(image_tokens)
        self._answer = answer_rule(self._sampling)

    def request(self, messages: Messages, attachments: Sequence[Attachment]) -> Generation:
        reader, toolbox, variables = self._reader, self._toolbox, self._variables
        turns, begun = split_final(parse_messages(messages, attachments), self._goes_on)

        def count(kept: Sequence[Turn]) -> int:
            return len(reader.with_begun(reader.chat_tokens(kept, toolbox, variables)[0], begun, variables))

        kept = truncated(reader, turns, count, self._sampling.max_tokens) if self._truncates else turns
        prompt = reader.chat(kept, toolbox, variables, begun)
        text = begun.text if begun else ""
        request = self._model._generation(prompt, self._sampling, True, toolbox, variables, text, self._answer)
        request.dropped_messages = len(turns) - len(kept)
        if request.dropped_messages:
            notices.warning(
                "The chat has outgrown the context of %d tokens: dropped the oldest %d of its %d messages.",
                self._model.context,
                request.dropped_messages,
                len(turns) + bool(begun),
            )
        return request
