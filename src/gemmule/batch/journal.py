"""The output, and beside it what a later run needs to go on with it.

OUT.resume is a line of JSON with the job's settings, and then a line for each result: the key of its id and the digest
of its question, in hexadecimal. That line is written before the result.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import filelock

from gemmule.batch.rows import DataSet, key_of
from gemmule.core.atomic import replacing
from gemmule.core.errors import OutputError

VERSION = 1
SYNC_SECONDS = 5  # the most work that a power cut loses

_ENTRY = re.compile(rb"([0-9a-f]{24}) ([0-9a-f]{16})\n")
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # some readers end a line at these


class Journal:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path = path
        self._settings = json.loads(json.dumps(settings))
        self._resume = path.with_name(path.name + ".resume")
        self._open = ExitStack()
        self._synced = time.monotonic()
        self._files: list[BinaryIO] = []
        self.finished: set[bytes] = set()
        self.failed = 0

    def __enter__(self) -> Self:
        if self._path.exists() and not self._path.is_file():
            raise OutputError(f"The output {self._path} is not a file. Name a JSONL file.")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._open.enter_context(filelock.FileLock(f"{self._path}.lock", timeout=0))
        except filelock.Timeout:
            raise OutputError(f"Another job is writing {self._path}. Wait for it, or name another output.") from None
        self._open.callback(self._remove_lock)
        return self

    def _remove_lock(self) -> None:
        with suppress(OSError):
            Path(f"{self._path}.lock").unlink()

    def __exit__(self, *_: object) -> None:
        with self._open:
            self._sync()

    def resume(self, rows: DataSet, retry_failed: bool) -> None:
        """Keep the results that are there, if this job would have asked the same. A mended row is asked again."""
        if not self._path.exists() or not self._path.stat().st_size:
            return
        digests = self._read_resume()
        unseen = {key: has_failed for key, has_failed, _ in self._results()}
        for row in rows:
            key = key_of(row.id)
            has_failed = unseen.get(key)
            if has_failed is None:
                continue
            is_same = key not in digests or digests[key] == row.digest()
            if not (is_same or has_failed):
                raise self._foreign(f"another input: the row {row.id!r:.100} has changed")
            if is_same and not (has_failed and retry_failed):
                self.finished.add(key)
                self.failed += has_failed
            del unseen[key]
        gone = sum(not has_failed for has_failed in unseen.values())
        if gone:
            raise self._foreign(f"another input: {rows.path} lacks {gone:,} of its rows")
        self._keep_finished()

    def write(self, result: Mapping[str, Any], digest: bytes) -> bool:
        """Returns whether the row is new. A task that a cluster runs again may deliver one twice."""
        key = key_of(result["id"])
        if key in self.finished:
            return False
        line = json.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace")
        try:
            for file, text in zip(self._appenders(), (f"{key.hex()} {digest.hex()}".encode(), line), strict=True):
                file.write(text + b"\n")
                file.flush()
            if time.monotonic() > self._synced + SYNC_SECONDS:
                self._sync()
        except OSError as error:
            raise OutputError(f"Cannot write {self._path}: {error.strerror}. The same command resumes.") from error
        self.finished.add(key)
        self.failed += result["error"] is not None
        return True

    def _appenders(self) -> list[BinaryIO]:
        """Opened at the first result, so that a job which cannot start leaves nothing behind."""
        if not self._files:
            if not self.finished:
                with replacing(self._resume) as partial:
                    partial.write_text(json.dumps({"version": VERSION, "settings": self._settings}) + "\n")
            self._files = [self._open.enter_context(path.open("ab")) for path in (self._resume, self._path)]
            if self.finished:
                self._files[0].write(b"\n")  # ends a torn entry
        return self._files

    def _sync(self) -> None:
        self._synced = time.monotonic()
        for file in self._files:
            os.fsync(file.fileno())

    def _read_resume(self) -> dict[bytes, bytes]:
        try:
            with self._resume.open("rb") as file:
                header = json.loads(file.readline())
                if header["version"] > VERSION:
                    raise OutputError(f"{self._resume} was written by a later gemmule. Upgrade to resume it.")
                for name in dict.fromkeys([*self._settings, *header["settings"]]):
                    was = header["settings"].get(name)
                    if was != self._settings.get(name):
                        shown = "not set" if was is None else f"{was!r:.200}"
                        option = f"--{name.replace('_', '-')} ({shown})"
                        raise self._foreign("another model" if name == "model" else f"another {option}")
                entries = filter(None, map(_ENTRY.fullmatch, file))
                return {bytes.fromhex(entry[1].decode()): bytes.fromhex(entry[2].decode()) for entry in entries}
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            raise OutputError(
                f"{self._path} exists, and {self._resume.name} beside it is missing or damaged, so it cannot be "
                "resumed. Name another output, or delete this one."
            ) from None

    def _results(self) -> Iterator[tuple[bytes, bool, bytes]]:
        """Each whole line, with its key and whether it failed."""
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    result = json.loads(line)
                    yield key_of(result["id"]), result.get("error") is not None, line.rstrip(b"\r\n") + b"\n"
                except (ValueError, KeyError, TypeError, RecursionError):
                    if line.strip() and file.peek(1):  # only the last can be torn
                        raise OutputError(
                            f"Line {number} of {self._path} is no result. Delete that line, and its row is done again."
                        ) from None

    def _keep_finished(self) -> None:
        kept = [len(line) for key, _, line in self._results() if key in self.finished]
        if (sum(kept), len(kept)) == (self._path.stat().st_size, len(self.finished)):
            return
        unwritten = set(self.finished)
        with replacing(self._path) as partial, partial.open("wb") as file:
            for key, _, line in self._results():
                if key in unwritten:
                    unwritten.remove(key)
                    file.write(line)

    def _foreign(self, cause: str) -> OutputError:
        return OutputError(f"{self._path} holds results of {cause}. Name another output, or delete this one.")
