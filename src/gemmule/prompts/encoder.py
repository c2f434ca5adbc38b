"""Raw prompts and chats as token ids."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property

from gemmule.errors import PromptError
from gemmule.prompts.family_templates import family_template
from gemmule.prompts.messages import Turn, merge_neighbours, without_system_role
from gemmule.prompts.template import ChatTemplate, TemplateRefusal
from gemmule.tokenizer.base import PieceFinder, TextSetup

# Tokenizers type some of these as ordinary tokens, yet they steer the model.
_MARKERS = (
    *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>", "<image>"),
    *(f"<{edge}_function_{part}>" for edge in ("start", "end") for part in ("declaration", "call", "response")),
    *("<escape>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|im_start|>", "<|im_end|>"),
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>"),
)
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{4,30}\]")


class PromptEncoder:
    def __init__(self, setup: TextSetup, family: str, model: str) -> None:
        self._setup, self._tokenizer, self._family, self._model = setup, setup.tokenizer, family, model

    def raw(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(_checked(text))
        return self._with_one_bos(tokens) if self._setup.adds_bos else tokens

    def chat(self, turns: Sequence[Turn]) -> list[int]:
        """Markers inside messages are hidden from the template behind stand-ins, and then spelled out."""
        self._tokenizer.encode("")  # a missing tokenizer is the first thing to report
        nonce, hidden = secrets.token_hex(12), list[str]()

        def hide(text: str) -> str:
            parts = []
            for part, is_marker in self._marker_finder.split(_checked(text)):
                parts.append(f"{nonce}{len(hidden)}x" if is_marker else part)
                hidden.extend([part] * is_marker)
            return "".join(parts)

        text = self._render([Turn(turn.role, hide(turn.content)) for turn in turns])
        if hidden:
            tokens = []
            for part, is_marker in self._marker_finder.split(text):
                shown = re.sub(rf"{nonce}(\d+)x", lambda match: hidden[int(match[1])], part)
                tokens += [self._markers[part]] if is_marker else self._ordinary(shown)
        else:
            tokens = self._tokenizer.encode(text)
        return self._with_one_bos(tokens) if self._setup.chats_need_bos else tokens

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        assert self._setup.bos is not None
        start = next((index for index, token in enumerate(tokens) if token != self._setup.bos), len(tokens))
        return [self._setup.bos, *tokens[start:]]

    def _render(self, turns: list[Turn]) -> str:
        """Reshape the chat, as little as possible, until the template takes it and drops no system message."""
        for attempt in (turns, merge_neighbours(turns)):
            try:
                if self._keeps_system_messages(attempt):
                    return self._apply_template(attempt)
            except TemplateRefusal:
                continue
        return self._apply_template(without_system_role(turns))

    def _keeps_system_messages(self, turns: list[Turn]) -> bool:
        probes = {index: secrets.token_hex(8) for index, turn in enumerate(turns) if turn.role == "system"}
        text = self._apply_template([Turn(turn.role, probes.get(index, "x")) for index, turn in enumerate(turns)])
        return all(probe in text for probe in probes.values())

    def _apply_template(self, turns: list[Turn]) -> str:
        pieces = {
            name: self._tokenizer.token_bytes(token).decode(errors="replace")
            for name, token in (("bos_token", self._setup.bos), ("eos_token", self._setup.eos))
            if token is not None
        }
        messages = [{"role": turn.role, "content": turn.content} for turn in turns]
        return self._template.render({"messages": messages, "add_generation_prompt": True, "tools": None, **pieces})

    @cached_property
    def _source(self) -> str:
        return self._setup.template or family_template(self._family, self._tokenizer, self._model)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._source, self._model)

    @cached_property
    def _markers(self) -> dict[str, int]:
        """Control tokens, known markers, and whatever else the template writes as one tag-like token."""
        candidates = {piece: self._tokenizer.token_id(piece) for piece in (*_MARKERS, *_TAG.findall(self._source))}
        return {piece: token for piece, token in candidates.items() if token is not None} | dict(
            self._tokenizer.control_tokens
        )

    @cached_property
    def _marker_finder(self) -> PieceFinder:
        return PieceFinder(self._markers)

    def _ordinary(self, text: str) -> list[int]:
        pieces = {token: piece for piece, token in self._markers.items() if piece in text}
        tokens = []
        for token in self._tokenizer.encode_ordinary(text):
            tokens += self._spelled(pieces[token]) if token in pieces else [token]
        return tokens

    def _spelled(self, marker: str) -> list[int]:
        """A marker that the tokenizer matches even in ordinary text is encoded in parts that it cannot match."""
        tokenizer = self._tokenizer
        if not tokenizer.adds_leading_space:
            return [
                token for part in (marker[0], marker[1:-1], marker[-1]) for token in tokenizer.encode_ordinary(part)
            ]
        byte_tokens = (tokenizer.token_id(f"<0x{byte:02X}>") for byte in marker.encode())
        return [token for token in byte_tokens if token is not None]


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"The text is not valid Unicode: character {error.start} is a lone surrogate. Decode the input as UTF-8."
        ) from None
    return text
