"""`weights_cache=`: when the file is reused, and when it is rebuilt."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gemmule.checkpoints import weights_cache
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.files import WeightFile
from gemmule.core.errors import GemmuleError, ModelFileError, OptionError
from gemmule.core.notices import notices


def through_cache(path: Path, options: Mapping[str, Any], build: Callable[[], Checkpoint]) -> Checkpoint:
    """`options` are the source and whatever else shapes the weights; `build` opens and quantizes that source."""
    recipe = {name: None if value is None else os.fspath(value) for name, value in options.items()}
    fault = None
    if path.exists():
        if not weights_cache.is_cache(file := WeightFile.open(path)):
            raise OptionError(f"weights_cache={path} exists and is no weights cache. Name a new file.")
        try:
            index = weights_cache.read_index(file)
            if (fault := _staleness(index, recipe, path)) is None:
                return weights_cache.read_cache(file, index, check=True)
        except ModelFileError:
            fault = "is damaged"
    try:
        checkpoint = build()
    except GemmuleError as error:
        if fault is None:
            raise
        raise ModelFileError(f"The weights cache {path} {fault}, and cannot be rebuilt. {error}") from error
    if fault:
        notices.warning("Rebuilding the weights cache %s, which %s.", path, fault)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        weights_cache.write_cache(path, checkpoint, recipe)
    except OSError as error:
        notices.warning("Cannot save the weights cache %s: %s. Going on without it.", path, error.strerror)
        return checkpoint
    file = WeightFile.open(path)
    return weights_cache.read_cache(file, weights_cache.read_index(file), check=False)


def _staleness(index: Mapping[str, Any], recipe: Mapping[str, str | None], path: Path) -> str | None:
    """Files that are gone make nothing stale. Files that changed or appeared do."""
    places = index["places"]
    for name, value in recipe.items():
        was = index["recipe"].get(name)
        # The same words may name another file from another folder, and other words the same file.
        there = value is not None and name != "quantize" and Path(value).exists()
        if (value is None) != (was is None) or (not _among(Path(value or ""), places) if there else value != was):
            return f"was made with another {name}"
    now = weights_cache.stamp(places, path)
    return None if all(index["stamp"].get(name) == stamp for name, stamp in now.items()) else "is older than its source"


def _among(path: Path, places: list[str]) -> bool:
    known = {Path(place).resolve() for place in places}
    return path.resolve() in known or (path.is_dir() and path.resolve() in {place.parent for place in known})
