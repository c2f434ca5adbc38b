"""Which file holds the weights, among the files of a folder or of a hub repository."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from gemmule.checkpoints import lora
from gemmule.checkpoints.gguf_model import SPLIT_SUFFIX
from gemmule.checkpoints.hf_folder import INDEX_FILE, SHARD, SINGLE_FILE
from gemmule.core.errors import ModelFileError, UnsupportedError

DEFAULT_TAGS = ("Q4_K_M", "Q4_0", "Q8_0")


def choose_mmproj(files: Collection[str], weights: str) -> str | None:
    """The projector that goes with a GGUF: a 16-bit one, if there is a choice."""
    projectors = [name for name in sorted(files) if re.search(r"(^|/)(?!\._)[^/]*mmproj[^/]*\.gguf$", name.lower())]
    if not weights.lower().endswith(".gguf"):
        return None
    return min(projectors, key=lambda name: "f16" not in name.lower(), default=None)


def choose_weights(
    place: str, files: Collection[str], tag: str | None, default_tags: Collection[str] = ()
) -> list[str]:
    """A safetensors file, an index of shards, a .sbs file, or the parts of a GGUF."""
    if tag is None:
        plain = [name for name in files if name.endswith(".safetensors") and "/" not in name]
        if found := [name for name in (SINGLE_FILE, INDEX_FILE, lora.WEIGHTS_FILE) if name in files]:
            return found[:1]
        if any(SHARD.search(name) for name in plain):
            raise ModelFileError(f"{place} has shards but no {INDEX_FILE}. Download that file too.")
        if len(plain) == 1:
            return plain
    if not any(name.lower().endswith(".gguf") for name in files) and (
        sbs := sorted(name for name in files if name.endswith(".sbs"))
    ):
        if len(matches := [name for name in sbs if tag in (None, name, name.removesuffix(".sbs"))]) != 1:
            raise ModelFileError(f"{place} has these .sbs files: {', '.join(sbs)}. Name one of them.")
        return matches

    models: dict[str, list[str]] = {}
    for name in sorted(files):
        base = PurePosixPath(name).name.lower()
        if base.endswith(".gguf") and "mmproj" not in base and not base.startswith("._"):
            models.setdefault(SPLIT_SUFFIX.sub("", name), []).append(name)
    if not models:
        if any(name.endswith((".bin", ".pt", ".pth")) for name in files) and tag is None:
            raise UnsupportedError(
                f"{place} has only PyTorch pickles, which gemmule never opens, since they can run code. "
                "Save the model as safetensors."
            )
        wanted, cure = (".gguf", f"Leave out ':{tag}'.") if tag else (".safetensors, .gguf or .sbs", "Check the name.")
        raise ModelFileError(f"{place} holds no {wanted} file. {cure}")
    if tag is None and len(models) == 1:
        return next(iter(models.values()))
    for candidate in [tag] if tag else default_tags:
        ending = re.compile(rf"(^|[-_./]){re.escape(candidate.removesuffix('.gguf'))}\.gguf$", re.IGNORECASE)
        if matches := [name for name in models if ending.search(name)]:
            return models[min(matches, key=len)]
    cause = f"no GGUF tagged {tag}" if tag else "several GGUF files"
    raise ModelFileError(f"{place} has {cause}. Name one of these: {', '.join(models)}.")
