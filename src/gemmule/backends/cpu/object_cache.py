"""Compiled kernels on disk. A cache that is damaged, full or read-only costs time and nothing else."""

import contextlib
import hashlib
import os
import sys
import tempfile
from pathlib import Path

DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("GEMMULE_CACHE"):
        return Path(chosen).expanduser()
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache") / "gemmule" / "kernels"


def read(key: str) -> bytes | None:
    try:
        content = (cache_folder() / key).read_bytes()
    except (OSError, RuntimeError):  # RuntimeError: this user has no home
        return None
    code = content[DIGEST_BYTES:]
    return code if content[:DIGEST_BYTES] == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=folder, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            Path(name).replace(folder / key)
        finally:
            Path(name).unlink(missing_ok=True)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
