"""Telling one model from another by its content, without reading all of it."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gemmule.checkpoints.opening import open_checkpoint
from gemmule.core.capabilities import runs_raw
from gemmule.core.pooling import PoolingSpec, is_dense
from gemmule.runtime.cache_fallback import source_or_cache

BLOCK_BYTES = 4096
MODEL_SAMPLES = 1024  # files of up to 4 MiB are read whole

_MODEL_FILE = re.compile(r".*\.safetensors|(.*config|tokenizer|chat_template|added_tokens)\.(json|model|jinja)")


@dataclass(frozen=True)
class Identity:
    fingerprint: str  # stays the same when the files move
    vocabulary_size: int
    takes_images: bool
    is_base: bool  # it continues text, and has no use for a chat template
    pooling: PoolingSpec | None  # an embedder's
    hidden_size: int


def identify(source: str, options: Mapping[str, Any]) -> Identity:
    """`options` are those of `load`."""
    files: dict[str, Any] = {name: options.get(name) for name in ("tokenizer", "config", "mmproj")}
    open_source = partial(open_checkpoint, source, adapter=options.get("lora"), **files)
    checkpoint = source_or_cache(options, open_source, open_checkpoint)
    paths = {place for place in checkpoint.places if place.is_file()}
    for folder in filter(Path.is_dir, checkpoint.places):
        paths |= {path for path in folder.iterdir() if _MODEL_FILE.fullmatch(path.name)}
    samples = sorted({_content(path) for path in paths})
    if checkpoint.spec.pooling:  # its dense layers lie in folders of their own
        dense = (tensor.read_rows(0, 1).tobytes() for name, tensor in checkpoint.tensors.items() if is_dense(name))
        samples += [repr(checkpoint.spec.pooling).encode(), *dense]
    if _is_preset(options):
        samples.append(str(options["config"]).encode())
    fingerprint = hashlib.sha256(b"".join(samples)).hexdigest()
    capabilities = checkpoint.capabilities
    is_base = runs_raw(options.get("tuned", checkpoint.tuned), capabilities)
    spec = checkpoint.spec
    return Identity(
        fingerprint, spec.vocabulary_size, "vision" in capabilities, is_base, spec.pooling, spec.hidden_size
    )


def _content(path: Path) -> bytes:
    """A config counts by its values, however it was saved."""
    if path.name.endswith("config.json"):
        with contextlib.suppress(OSError, ValueError, RecursionError):
            return hashlib.sha256(json.dumps(json.loads(path.read_bytes()), sort_keys=True).encode()).digest()
    return sample_of(path, MODEL_SAMPLES)


def _is_preset(options: Mapping[str, Any]) -> bool:
    return not Path(options.get("config") or "").expanduser().exists()


def sample_of(path: Path, blocks: int) -> bytes:
    """A digest of a file's size and of evenly spread blocks; empty if it cannot be read."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            size = path.stat().st_size
            digest = hashlib.sha256(str(size).encode())
            count = min(blocks, -(-size // BLOCK_BYTES))
            for index in range(count):
                file.seek(max(0, size - BLOCK_BYTES) * index // max(1, count - 1))
                digest.update(file.read(BLOCK_BYTES))
    except (OSError, ValueError):
        return b""
    return digest.digest()
