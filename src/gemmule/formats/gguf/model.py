"""A model in GGUF, whole or split."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.file_names import GGUF_PART
from gemmule.core.files import WeightFile, damaged
from gemmule.core.settings import Settings
from gemmule.formats.gguf.container import GgufFile, read_gguf

TOWER_PREFIXES = ("v.", "mm.")  # Ollama keeps such tensors in the model's own file
SOUND_PREFIXES = ("a.", "mm.a.")  # these too
ROPE_DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class GgufModel:
    parts: list[GgufFile]

    @property
    def metadata(self) -> Settings:
        return self.parts[0].metadata

    @property
    def architecture(self) -> str:
        metadata = self.metadata
        architecture = metadata.get("general.architecture", str)
        kind = metadata.get("general.type", str)
        cure = "Name the model's own GGUF"
        if kind == "adapter":
            raise ModelFileError(f"{metadata.path} is a LoRA adapter, not a model. {cure}.")
        if kind == "mmproj" or architecture == "clip":
            raise ModelFileError(
                f"{metadata.path} is a vision projector (mmproj), not a model. {cure}, and this one with --mmproj."
            )
        if architecture is None:
            raise metadata.invalid("general.architecture", "the name of an architecture")
        return architecture

    def tensors(self, without: tuple[str, ...] = ()) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for part in self.parts:
            own = part.tensors(without)
            twice = tensors.keys() & own.keys()
            if twice:
                raise damaged(part.file.path, f"the tensor {min(twice)} is in an earlier part too")
            tensors |= own
        return tensors


def read_model(file: WeightFile, open_file: Callable[[Path], WeightFile]) -> GgufModel:
    """Any part of a split model leads to all of them."""
    given = read_gguf(file)
    count = given.metadata.size("split.count", most=99999) if given.metadata.optional_number("split.count") else 1
    if count == 1:
        return GgufModel([given])
    if not GGUF_PART.search(file.path.name):
        raise ModelFileError(
            f"{file.path} is one of {count} parts, and the others are found by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    paths = [file.path.with_name(GGUF_PART.sub(f"-{n + 1:05}-of-{count:05}", file.path.name)) for n in range(count)]
    return GgufModel([given if path == file.path else read_gguf(open_file(path)) for path in paths])
