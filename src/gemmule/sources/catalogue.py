"""The models of gemmule's store and of Ollama's, by name. Nothing here writes."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from gemmule.core.errors import ModelFileError, UnsupportedError
from gemmule.core.files import read_bytes, reading
from gemmule.core.settings import Settings
from gemmule.sources import manifest
from gemmule.sources.layers import StoredModel
from gemmule.sources.model_name import ModelName
from gemmule.sources.nearest import did_you_mean

VERSION = 1
VERSION_FILE = "store.json"

_SYSTEM_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")


class NoSuchModelError(ModelFileError):
    """A store or a registry lacks the name."""


def own_root() -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return Path(os.path.expanduser(os.environ.get("GEMMULE_MODELS") or data / "gemmule" / "models")).absolute()  # noqa: PTH111 (never raises)


def ollama_roots() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(chosen)] if chosen else [Path.home() / ".ollama" / "models", *map(Path, _SYSTEM_STORES)]


def check_version(root: Path) -> None:
    version = Settings.read(root / VERSION_FILE, optional=True).size("version", VERSION)
    if version > VERSION:
        raise UnsupportedError(
            f"The model store in {root} has version {version}, and this gemmule reads up to {VERSION}. "
            "Upgrade gemmule, or name another folder in GEMMULE_MODELS."
        )


@dataclass(frozen=True)
class Entry:
    name: ModelName
    root: Path
    path: Path  # of its manifest
    is_own: bool  # otherwise it is Ollama's

    def content(self) -> bytes:
        return read_bytes(self.path)

    def digest(self) -> str:
        return hashlib.sha256(self.content()).hexdigest()

    def modified(self) -> float:
        with reading(self.path):
            return self.path.stat().st_mtime

    def model(self) -> StoredModel:
        return StoredModel(str(self.name), self.root, self.path, manifest.parse(self.path, self.content()))


def manifest_path(root: Path, name: ModelName) -> Path:
    """Windows takes no colon in a folder's name."""
    return root / "manifests" / name.host.replace(":", "+") / name.namespace / name.model / name.tag


def entries_in(root: Path, is_own: bool) -> dict[str, Entry]:
    if not os.access(root, os.R_OK):
        return {}
    if is_own:
        check_version(root)

    def unreadable(error: OSError) -> None:
        """Blobs would be taken for unused, if their manifest were passed over."""
        if is_own and not isinstance(error, FileNotFoundError):
            with reading(Path(error.filename)):
                raise error

    entries = {}
    for folder, inner, files in os.walk(root / "manifests", onerror=unreadable, followlinks=True):
        parts = Path(folder).relative_to(root / "manifests").parts
        if len(parts) == 3:
            inner.clear()
        for tag in files if len(parts) == 3 else ():
            name = ModelName.parse(f"{'/'.join(parts).replace('+', ':')}:{tag}")
            if name:
                entries[name.key] = Entry(name, root, Path(folder, tag), is_own)
    return entries


def ollama_entries() -> dict[str, Entry]:
    return {key: entry for root in reversed(ollama_roots()) for key, entry in entries_in(root, is_own=False).items()}


def entries() -> dict[str, Entry]:
    """By their names' keys. One of gemmule's hides one of Ollama's."""
    return ollama_entries() | entries_in(own_root(), is_own=True)


def names() -> list[str]:
    return sorted(str(entry.name) for entry in entries().values())


def key_of(text: str) -> str:
    """Empty for what is no name."""
    name = ModelName.parse(text)
    return name.key if name else ""


def lookup(text: str) -> Entry | None:
    key = key_of(text)
    return entries().get(key) if key else None


def has_blob(name: str) -> bool:
    return any(os.access(root / "blobs" / name, os.R_OK) for root in (own_root(), *ollama_roots()))


def find(text: str) -> Entry:
    entry = entries().get(ModelName.of(text).key)
    if entry is None:
        hint = did_you_mean(text, names())
        raise NoSuchModelError(f"The model {text!r} was not found.{hint} `gemmule list` shows the stored names.")
    return entry


def find_in_ollama(text: str) -> Entry:
    known = ollama_entries()
    if key_of(text) not in known:
        there = f"It has: {', '.join(sorted(known))}" if known else "It is empty or missing: check OLLAMA_MODELS"
        store = ollama_roots()[0]
        hint = did_you_mean(text, known)
        raise NoSuchModelError(f"Ollama's store in {store} has no {text}.{hint} {there}. Or run `ollama pull {text}`.")
    return known[key_of(text)]
