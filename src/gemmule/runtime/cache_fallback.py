"""Describing a model of which only the weights cache is left."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from gemmule.core.errors import GemmuleError

Result = TypeVar("Result")


def source_or_cache(
    options: Mapping[str, Any], from_source: Callable[[], Result], from_cache: Callable[[Path], Result]
) -> Result:
    """`load` runs from its weights cache when the source is gone, so a look ahead of it must too."""
    try:
        return from_source()
    except GemmuleError:
        cache = Path(options.get("weights_cache") or "").expanduser()
        if not cache.is_file():
            raise
        return from_cache(cache)
