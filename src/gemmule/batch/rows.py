"""From records to rows that a model can answer, each with an id of its own."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemmule.batch.records import Record, open_records
from gemmule.batch.template import Template
from gemmule.batch.text_tables import is_undecoded
from gemmule.core.errors import OptionError, PromptError
from gemmule.core.notices import notices
from gemmule.runtime.fingerprint import sample_of

IMAGE_SAMPLES = 4  # a resume reads this many blocks of every finished image
MEDIA = {"image": "images", "audio": "sounds", "video": "videos"}  # each column's field of a row


def key_of(row_id: Any) -> bytes:
    """What stands for an id in memory. 1 and "1" differ."""
    return hashlib.blake2b(json.dumps(row_id, sort_keys=True).encode(), digest_size=12).digest()


@dataclass(frozen=True)
class Row:
    id: Any
    prompt: str = ""
    images: tuple[str | bytes, ...] = ()
    fault: str | None = None
    sounds: tuple[str | bytes, ...] = ()  # only an embedder's rows have these two
    videos: tuple[str | bytes, ...] = ()

    def digest(self) -> bytes:
        """Of what the model is asked. It stays the same when the files move."""
        digest = hashlib.blake2b(json.dumps([self.prompt, bool(self.fault)]).encode(), digest_size=8)
        for file in (*self.images, *self.sounds, *self.videos):
            is_data = isinstance(file, bytes) or file.startswith("data:")
            digest.update(repr(file).encode() if is_data else sample_of(Path(str(file)), IMAGE_SAMPLES))
        return digest.digest()


class DataSet:
    """Making one reads the whole input once, so that what is wrong with it is known before any work."""

    def __init__(self, path: Path, prompt: str | None, embeds: bool = False) -> None:
        if prompt is None and path.is_dir() and not embeds:
            raise OptionError('A folder of images needs --prompt, such as --prompt "caption en".')
        self.path = path
        self.embeds = embeds
        self._media = list(MEDIA) if embeds else ["image"]
        self._needs_text = prompt is not None or not embeds  # a picture alone can be embedded
        self._template = Template(("{text}" if embeds else "{prompt}") if prompt is None else prompt)
        self._folder = (path if path.is_dir() else path.parent).absolute()
        self._records = open_records(path, self._template.columns, ("id", *self._media))
        self.count = self.with_images = 0
        self._numbers_clash = False
        self._has_prompt = prompt is not None
        self._survey()

    def __iter__(self) -> Iterator[Row]:
        for number, record in enumerate(self._records(), 1):
            row_id = _own_id(record)
            if row_id is None:
                row_id = f"row {number}" if self._numbers_clash else number
            try:
                yield self._row(row_id, record)
            except PromptError as error:
                yield Row(row_id, fault=f"{self.path.name}, {record.place}: {error}")

    def _survey(self) -> None:
        ids: set[bytes] = set()
        numbered: list[int] = []
        columns: dict[str, None] = {}
        first_fault = ""
        for self.count, record in enumerate(self._records(), 1):  # noqa: B020
            row_id = _own_id(record)
            if row_id is None:
                numbered.append(self.count)
            elif key_of(row_id) in ids:
                raise PromptError(
                    f"{self.path}, {record.place}: the id {row_id!r:.100} is used twice, so its answers could not be "
                    "told apart. Correct it, or rename the column to get row numbers."
                )
            else:
                ids.add(key_of(row_id))
            columns |= dict.fromkeys(
                name for name in record.cells if len(columns) < 100 or name in self._template.columns
            )
            self.with_images += bool(record.cells.get("image"))
            if record.fault and not first_fault:
                first_fault = f"{record.place}: {record.fault}"
        self._numbers_clash = bool(ids) and any(key_of(number) in ids for number in numbered)

        if not self.count:
            raise PromptError(f"{self.path} has no {'images' if self.path.is_dir() else 'rows'}. Check the path.")
        if not columns and first_fault:
            raise PromptError(f"No row of {self.path} can be read; {first_fault}")
        missing = [name for name in self._template.columns if name not in columns]
        if missing and (self._needs_text or not columns.keys() & self._media):
            cure = "Correct --prompt; {{ and }} give braces" if self._has_prompt else 'Name one: --prompt "{column}"'
            names = ", ".join(filter(None, columns))[:500]
            raise PromptError(f"{self.path} has no column {missing[0]!r}. Its columns are: {names}. {cure}.")
        if not (self._template.columns or self.with_images):
            notices.warning("--prompt names no column in braces, and there are no images, so all rows are alike.")

    def _row(self, row_id: Any, record: Record) -> Row:
        cells = record.cells
        if record.fault:
            raise PromptError(record.fault)
        if not (self._has_prompt or self.embeds) and isinstance(cells.get("prompt"), list | dict):
            raise PromptError("Its prompt must be text, and no list of messages or ids.")
        prompt = self._template.fill(cells) if self._needs_text or _is_set(cells.get("text")) else ""
        files: dict[str, Any] = {MEDIA[column]: self._files(column, cells.get(column)) for column in self._media}
        if is_undecoded(prompt):
            raise PromptError("It has bytes that are not text. Save the file as UTF-8.")
        if not (any(files.values()) or prompt.strip()):
            raise PromptError(f"Its {'prompt' if self._needs_text else 'text'} is empty.")
        if not (any(files.values()) or self._template.columns) and self.with_images:
            raise PromptError("It has no image.")
        return Row(row_id, prompt, **files)

    def _files(self, column: str, given: Any) -> tuple[str | bytes, ...]:
        return tuple(
            self._file(column, each) for each in (given if isinstance(given, list) else [given]) if _is_set(each)
        )

    def _file(self, column: str, value: Any) -> str | bytes:
        if isinstance(value, dict):  # as Hugging Face's data sets store one
            value = value.get("bytes") or value.get("path")
        if not isinstance(value, str | bytes):
            raise PromptError(f"Its {column} must be a path, not {value!r:.100}.")
        if isinstance(value, bytes) or value.startswith(("data:", "http://", "https://")):
            return value
        spellings = dict.fromkeys((value, value.strip(), value.strip().replace("\\", "/")))
        try:
            paths = [folder / Path(name).expanduser() for folder in (self._folder, Path.cwd()) for name in spellings]
            return str(next((path for path in paths if path.exists()), paths[0]))
        except (OSError, RuntimeError) as error:
            raise PromptError(f"Its {column} {value!r:.100} cannot be opened: {error}"[:400]) from None


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value.strip())


def _own_id(record: Record) -> Any:
    """Parquet's dates and decimals, which JSON lacks, become text."""
    value = record.cells.get("id")
    if not _is_set(value):
        return None
    try:
        return value if type(value) in (str, int) else json.loads(json.dumps(value, default=str, allow_nan=False))
    except (ValueError, RecursionError):
        return None
