"""Writing a file or a folder so that its final name never holds half of it."""

import contextlib
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name beside `path` to write to, which takes its place if the block ends well."""
    path = path.resolve()
    prefix = f".{path.name[:100]}."
    for left in path.parent.glob(f"{glob.escape(prefix)}*-*.partial"):  # by writers that were killed
        writer = left.name.removeprefix(prefix).partition("-")[0]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            _remove(left)
    partial = path.with_name(f"{prefix}{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        yield partial
        if partial.is_dir() and path.is_dir():  # a folder cannot be renamed over another
            old = path.rename(partial.with_suffix(".old"))
            partial.rename(path)
            _remove(old)
            return
        if partial.is_file():
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
