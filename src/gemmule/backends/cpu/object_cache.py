"""Compiled kernels on disk. A cache that is damaged, full or read-only costs time and nothing else.

A file is a digest and then the code. Its modification time is the day of its last use. A process that adds kernels
also evicts the least recently used, with no lock: whoever loses a file compiles it again.
"""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

DIGEST_BYTES = 32
MAX_BYTES = 128 << 20
DAY_SECONDS = 24 * 60 * 60

# The folder may be one that the user keeps other files in.
_KERNEL_NAME = re.compile(r"k[0-9a-f]{40}")
_PARTIAL_NAME = re.compile(rf"{_KERNEL_NAME.pattern}\.\w+\.partial")


def key_for(identity: str) -> str:
    """A kernel's file name, which is its symbol too."""
    return "k" + hashlib.sha256(identity.encode()).hexdigest()[:40]


def cache_folder() -> Path:
    if chosen := os.environ.get("GEMMULE_CACHE"):
        return Path(chosen).expanduser()
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache") / "gemmule" / "kernels"


def read(key: str) -> bytes | None:
    try:
        path = cache_folder() / key
        code = _verified_code(path)
    except (OSError, RuntimeError):  # RuntimeError: this user has no home
        return None
    with contextlib.suppress(OSError):
        if code is not None and _is_old(path.stat()):
            os.utime(path)
    return code


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=f"{key}.", suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            Path(name).replace(folder / key)
        finally:
            Path(name).unlink(missing_ok=True)
        _prune_once(folder)


@cache
def _prune_once(folder: Path) -> None:
    """Once in a process, which adds too little to be worth a listing for each kernel."""
    kernels: list[tuple[float, int, str]] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # another process may be pruning too
                if not entry.is_file(follow_symlinks=False):
                    continue
                if _KERNEL_NAME.fullmatch(entry.name):
                    kernels.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
                elif _PARTIAL_NAME.fullmatch(entry.name) and _is_old(entry.stat()):
                    (folder / entry.name).unlink()
    total = 0
    for _, size, name in sorted(kernels, reverse=True):
        total += size
        with contextlib.suppress(OSError):
            if total > MAX_BYTES and _verified_code(folder / name) is not None:  # the digest proves it ours
                (folder / name).unlink()


def _is_old(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime > DAY_SECONDS


def _verified_code(path: Path) -> bytes | None:
    content = path.read_bytes()
    code = content[DIGEST_BYTES:]
    return code if content[:DIGEST_BYTES] == _digest(path.name, code) else None


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
