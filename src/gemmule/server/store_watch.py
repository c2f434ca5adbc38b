"""The stores' models, as a server without named ones offers them. Other processes may change the stores."""

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmule.core.errors import GemmuleError
from gemmule.core.machine import release_freed_memory
from gemmule.server.errors import log
from gemmule.server.served_model import ServedModel
from gemmule.server.settings import ModelSettings
from gemmule.sources import catalogue
from gemmule.sources.catalogue import Entry
from gemmule.sources.locator import STORED


@dataclass(frozen=True)
class Sighting:
    stamp: Hashable  # of its manifest
    served: ServedModel | None
    fault: str = ""  # why it cannot be served


def scan(known: Mapping[str, Sighting], options: Mapping[str, Any]) -> dict[str, Sighting]:
    """By their names' keys. Only a manifest that is new or has changed has its model's headers read."""
    seen = {}
    for key, entry in catalogue.entries().items():
        with contextlib.suppress(FileNotFoundError):  # it has just been removed
            status = entry.path.stat()
            stamp = (entry.path, status.st_ino, status.st_mtime_ns, status.st_size)
            seen[key] = known[key] if key in known and known[key].stamp == stamp else _look(entry, stamp, options)
    return seen


def _look(entry: Entry, stamp: Hashable, options: Mapping[str, Any]) -> Sighting:
    try:
        return Sighting(stamp, ServedModel(ModelSettings(f"{STORED}{entry.name}", str(entry.name), options), entry))
    except GemmuleError as error:
        log.warning("Leaving out %s: %s", entry.name, error)
        return Sighting(stamp, None, str(error))
    finally:
        release_freed_memory()
