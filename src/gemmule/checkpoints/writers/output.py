"""What the writers share."""

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.codecs.recoding import Recoder
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.core.errors import UnsupportedError
from gemmule.core.spec import ModelSpec
from gemmule.tokenizer.base import TextSetup


@dataclass(frozen=True)
class Written:
    name: str
    tensor: Tensor
    sources: Sequence[Origin]


@dataclass(frozen=True)
class OutputFile:
    path: Path
    parts: Sequence[bytes | Written]
    option: str | None = None  # the option of `load` that names this file, if it is not the main one


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint  # with any LoRA merged
    text: TextSetup
    out: Path
    quantize: str | None
    recoder: Recoder

    def lossless_type(self, tensor: Tensor, allowed: Sequence[str]) -> str:
        """The type of the source's file if the target has it, and otherwise the smallest that loses nothing.

        A matrix with a LoRA merged into it goes back to its base's type, if that is one which can be written.
        """
        stored = tensor.origin.type if tensor.origin.type in ("bf16", "q4_0", "q8_0") else tensor.format.name
        stored = stored if len(tensor.shape) > 1 else tensor.format.name
        if tensor.scale == 1 and stored in allowed:
            return stored
        return "bf16" if tensor.scale == 1 and stored == "sfp" else "f32"

    def cannot(self, target: str, what: str) -> UnsupportedError:
        return UnsupportedError(f"{target} cannot express {what} of {self.checkpoint.path}. Choose another format.")

    def require_same(self, target: str, read_back: ModelSpec, ignore: Sequence[str] = ()) -> None:
        """Compare the model with what a reader would make of the config that is about to be written."""
        for path, ours, theirs in _differences("", self.checkpoint.spec, read_back):
            if path.partition(".")[0] not in ignore:
                raise self.cannot(target, f"the {path} (it is {ours}, and would become {theirs})")


def _differences(path: str, ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    if dataclasses.is_dataclass(ours) and dataclasses.is_dataclass(theirs):
        for name in (field.name for field in dataclasses.fields(ours) if field.compare):
            yield from _differences(f"{path}.{name}".lstrip("."), getattr(ours, name), getattr(theirs, name))
    elif isinstance(ours, tuple) and isinstance(theirs, tuple) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from _differences(f"{path}.{index}", *pair)
    elif isinstance(ours, float) and isinstance(theirs, float):
        if not math.isclose(ours, theirs, rel_tol=1e-6):
            yield path, ours, theirs
    elif ours != theirs:
        yield path, reprlib.repr(ours), reprlib.repr(theirs)
