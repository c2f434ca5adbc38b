"""A model as found on disk: its spec and its tensors under gemmule's names, with nothing large read yet."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from gemmule.checkpoints.families import Family
from gemmule.checkpoints.files import DOWNLOAD_AGAIN
from gemmule.codecs.tensor import Tensor
from gemmule.core.capabilities import Capabilities, Capability
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import ImageSetup, ModelSpec, Shape
from gemmule.tokenizer.base import TextSetup, Tokenizer

TURN_ENDS: tuple[str, ...] = (
    "<end_of_turn>",
    "<|file_separator|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<end_of_utterance>",
)
TURN_ENDS += ("<turn|>", "<|tool_response>")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Literal["gguf", "hf", "sbs", "raw", "cache"]
    family: Family
    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    load_text: Callable[[], TextSetup]  # slow enough to run beside the loading of the weights
    tuned: bool | None  # None: the files do not say
    images: ImageSetup | None = None
    vision_fault: str | None = None  # why an image encoder that text can do without was left out
    tuned_is_guess: bool = False  # `tuned` comes from a file's name, or is None
    adapter: Path | None = None
    places: tuple[Path, ...] = ()  # the files and folders that it was read from
    find_sentencepiece: Callable[[], Path | None] = lambda: None  # for writers, when its tokenizer is not that

    @property
    def name(self) -> str:
        """The family as users know it."""
        if self.spec.two_way == "prefix":
            return "pali" + self.family.name
        return "smolvlm" if self.images and self.images.style == "idefics3" else self.family.name

    @property
    def capabilities(self) -> Capabilities:
        found: set[Capability] = {"detection"} if self.spec.two_way == "prefix" else {"chat", "tools"}
        if self.spec.vision:
            found.add("vision")
        if self.family.name == "gemma4":
            found.add("thinking")
        return frozenset(found | {"completion"})

    def without_duplicate_head(self) -> "Checkpoint":
        """Fine-tunes often store a tied head twice. A stored head that differs from the table is used."""
        head, table = self.tensors.get("head"), self.tensors["embedding"]
        if head is None or head is table or head.format != table.format:
            return self
        if not all(np.array_equal(a, b) for (_, a), (_, b) in zip(head.slabs(), table.slabs(), strict=True)):
            return self
        return replace(self, tensors={**self.tensors, "head": table})


def claim_tensors(
    path: Path, shapes: Mapping[str, Shape], stored: Mapping[str, Tensor], stored_name: Callable[[str], str]
) -> dict[str, Tensor]:
    """Pair a spec's weights with the stored tensors. Each side must account for all of the other."""
    names = {name: stored_name(name) for name in shapes}
    if missing := [theirs for theirs in names.values() if theirs not in stored]:
        raise ModelFileError(f"{path} lacks the tensor {_some(missing)}, which its config calls for. {DOWNLOAD_AGAIN}")
    if unused := sorted(stored.keys() - names.values()):
        raise ModelFileError(
            f"{path} holds the tensor {_some(unused)}, which nothing in its architecture uses, so the results would be "
            "wrong. Check that the config belongs to these weights, and merge any adapter into them."
        )
    for name, shape in shapes.items():
        if (found := stored[names[name]].shape) != shape:
            raise ModelFileError(
                f"{path}: the tensor {names[name]} has shape {list(found)}, but the config calls for {list(shape)}. "
                "Check that the config belongs to these weights."
            )
    return {name: stored[theirs] for name, theirs in names.items()}


def _some(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def translate(name: str, whole: Mapping[str, str], layer_prefix: str, per_layer: Mapping[str, str]) -> str:
    """gemmule's name for a weight in a format's spelling."""
    base, suffix = (name.removesuffix(".bias"), "bias") if name.endswith(".bias") else (name, "weight")
    if base in whole:
        return f"{whole[base]}.{suffix}"
    _, index, part = base.split(".")
    return f"{layer_prefix}.{index}.{per_layer[part]}.{suffix}"


def tuned_by_name(*names: str) -> bool | None:
    words = {word for name in names for word in re.split(r"[^a-z0-9]+", name.lower())}
    return True if words & {"it", "instruct", "chat"} else False if words & {"pt", "base"} else None


def text_setup(
    family: Family,
    tokenizer: Tokenizer,
    *,
    bos: int | None,
    eos: int | None,
    adds_bos: bool,
    end_tokens: Iterable[int],
    template: str | None,
    sampling: Mapping[str, float] | None,
    suppressed: Iterable[int] = (),
) -> TextSetup:
    """Correct what files are known to get wrong: Gemma always needs a BOS, and an end of turn always ends."""
    if family.is_gemma:
        bos, eos = tokenizer.token_id("<bos>") or bos, tokenizer.token_id("<eos>") or eos
    ends = {eos, *end_tokens, *map(tokenizer.token_id, TURN_ENDS)}
    defaults: Mapping[str, Any] = family.sampling if sampling is None else sampling
    banned = dict.fromkeys(suppressed, float("-inf"))
    return TextSetup(
        tokenizer,
        bos,
        eos,
        adds_bos=bos is not None and (adds_bos or family.is_gemma),
        chats_need_bos=bos is not None and family.is_gemma,
        end_tokens=frozenset(token for token in ends if token is not None),
        template=template or None,
        sampling={**defaults, "logit_bias": banned} if banned else defaults,
    )


def sampling_defaults(source: Mapping[str, object], keys: Mapping[str, str]) -> dict[str, float]:
    """The numbers that a file gives for sampling options, under the options' names."""
    return {option: value for option, key in keys.items() if isinstance(value := source.get(key), int | float)}
