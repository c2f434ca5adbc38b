"""Raw prompts and chats as token ids."""

import itertools
import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from gemmule.chat.image_format import Fragment, ImageFormat
from gemmule.chat.messages import Mark, Part, Turn
from gemmule.chat.rendering import ChatRenderer
from gemmule.core.errors import PromptError
from gemmule.core.step import EMBEDDED
from gemmule.families.gemma4.syntax import MARKS, THOUGHT, THOUGHT_END, TURN_END
from gemmule.families.paligemma.geometry import GEOMETRY
from gemmule.families.templates import family_template
from gemmule.media.views import Grid
from gemmule.tokenizer.base import PieceFinder, TextSetup

Encode = Callable[[str], list[int]]

# Tokenizers type some of these as ordinary tokens, yet they steer the model.
_MARKERS = (
    *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>", "<image>"),
    *(f"<{edge}_function_{part}>" for edge in ("start", "end") for part in ("declaration", "call", "response")),
    *("<escape>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|im_start|>", "<|im_end|>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(mark.piece for mark in MARKS),
    *("<|turn>", TURN_END, "<|image>", "<image|>", "<|image|>", "<|audio>", "<audio|>", "<|audio|>", "<|video|>"),
    *("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_separator|>"),
)
_TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{4,30}\]")


class PromptEncoder:
    """Images are given by their grids, and leave an EMBEDDED id for each row of their features."""

    def __init__(self, setup: TextSetup, family: str, model: str, images: ImageFormat | None) -> None:
        self._setup, self._tokenizer, self._family, self._model = setup, setup.tokenizer, family, model
        self._images = images
        self.is_paligemma = images is not None and images.setup.style == "paligemma"
        # Boxes and masks are answers, however a tokenizer types their tokens.
        self.control_tokens = {
            piece: token for piece, token in setup.tokenizer.control_tokens.items() if not GEOMETRY.fullmatch(piece)
        }
        ids = {mark: setup.tokenizer.token_id(mark.piece) for mark in MARKS if family == "gemma4"}
        # Empty unless the model has a syntax of its own for thoughts and tools.
        self.marks = {mark: token for mark, token in ids.items() if token is not None and None not in ids.values()}
        self.control_tokens |= {mark.piece: token for mark, token in self.marks.items()}

    def opens_thought(self, tokens: Sequence[int]) -> bool:
        ends = (self.marks[THOUGHT], self.marks[THOUGHT_END])
        return next((token for token in tokens[:-8:-1] if token in ends), None) == ends[0]

    def plain(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(_checked(text))
        return self._with_one_bos(tokens) if self._setup.adds_bos else tokens

    def raw(self, text: str, grids: Sequence[Grid] = ()) -> list[int]:
        """Images go where the text has their markers. If it has none, they come first."""
        if self._images is None or not (grids or self.is_paligemma):
            return self.plain(text)
        marker = self._images.marker
        if marker not in text or self.is_paligemma:
            self._check_marker_count(text.count(marker) or len(grids), grids)
            if self.is_paligemma:
                return self._paligemma(text.replace(marker, ""), grids, self._tokenizer.encode)
            text = marker * len(grids) + text.removeprefix("<bos>")
        tokens = self._with_images(_checked(text), grids, self._tokenizer.encode)
        return self._with_one_bos(tokens) if self._setup.adds_bos else tokens

    def chat(
        self, turns: Sequence[Turn], grids: Sequence[Grid] = (), thinking: bool | None = None, goes_on: bool = False
    ) -> list[int]:
        """Markers inside messages are hidden from the template behind stand-ins, and then spelled out.

        With `goes_on`, the last turn is the model's own, and stays open.
        """
        self._tokenizer.encode("")  # a missing tokenizer is the first thing to report
        nonce, hidden = secrets.token_hex(12), list[str]()

        def hide(text: str) -> str:
            parts = []
            for part, is_marker in self._marker_finder.split(_checked(text)):
                parts.append(f"{nonce}{len(hidden)}x" if is_marker else part)
                hidden.extend([part] * is_marker)
            return "".join(parts)

        def encode(text: str) -> list[int]:
            if nonce not in text:
                return self._tokenizer.encode(text)
            tokens = []
            for part, is_marker in self._marker_finder.split(text):
                shown = re.sub(rf"{nonce}(\d+)x", lambda match: hidden[int(match[1])], part)
                tokens += [self._markers[part]] if is_marker and part in self._markers else self._ordinary(shown)
            return tokens

        if self.is_paligemma:
            return self._paligemma(hide(turns[-1].text).strip(), grids, encode)

        def safe(part: Part) -> Part:
            if isinstance(part, Mark):  # a template would strip a thought that it could see
                return f"{nonce}m{MARKS.index(part)}x"
            return hide(part) if isinstance(part, str) else part

        variables = {} if thinking is None else {"enable_thinking": thinking}
        text = self._renderer.render(
            [Turn.of(turn.role, *map(safe, turn.parts)) for turn in turns],
            add_generation_prompt=not goes_on,
            **variables,
        )
        text = text.rstrip().removesuffix(TURN_END) if goes_on else text
        text = re.sub(rf"{nonce}m(\d+)x", lambda match: MARKS[int(match[1])].piece, text)
        tokens = self._with_images(text, grids, encode) if grids else encode(text)
        return self._with_one_bos(tokens) if self._setup.chats_need_bos else tokens

    def _paligemma(self, text: str, grids: Sequence[Grid], encode: Encode) -> list[int]:
        """Image slots, BOS, the text and a newline: no template, and nothing before the images."""
        assert self._images is not None
        words = encode(_checked(text).removesuffix("\n") + "\n")
        return [EMBEDDED] * self._images.view_tokens * len(grids) + self._with_one_bos(words)

    def _with_images(self, text: str, grids: Sequence[Grid], encode: Encode) -> list[int]:
        assert self._images is not None
        first, *rest = text.split(self._images.marker)
        self._check_marker_count(len(rest), grids)
        fragments: list[Fragment] = [first]
        for grid, after in zip(grids, rest, strict=True):
            fragments += [*self._images.fragments(grid), after]
        tokens: list[int] = []
        for is_text, run in itertools.groupby(fragments, key=lambda fragment: isinstance(fragment, str)):
            items: list[Any] = list(itertools.chain.from_iterable(run))
            tokens += encode("".join(items)) if is_text else items
        return tokens

    def _check_marker_count(self, count: int, grids: Sequence[Grid]) -> None:
        if self._images and count != len(grids):
            raise PromptError(
                f"The prompt has {count} {self._images.marker} markers for {len(grids)} images. "
                "Give one for each, or none."
            )

    def _with_one_bos(self, tokens: list[int]) -> list[int]:
        bos = self._setup.bos
        start = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
        return tokens if bos is None else [bos, *tokens[start:]]

    @cached_property
    def _source(self) -> str:
        return self._setup.template or family_template(self._family, self._tokenizer, self._model)

    @cached_property
    def _renderer(self) -> ChatRenderer:
        marker = self._images.marker if self._images else ""
        return ChatRenderer(self._source, self._setup, marker, self._model, only_text=self._family == "gemma4")

    @cached_property
    def _markers(self) -> dict[str, int]:
        """Control tokens, known markers, and whatever else the template writes as one tag-like token."""
        tags = [] if self.is_paligemma else _TAG.findall(self._source)
        candidates = {piece: self._tokenizer.token_id(piece) for piece in (*_MARKERS, *tags)}
        return {piece: token for piece, token in candidates.items() if token is not None} | self.control_tokens

    @cached_property
    def _marker_finder(self) -> PieceFinder:
        return PieceFinder([*self._markers, self._images.marker if self._images else ""])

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
