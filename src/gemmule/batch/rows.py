"""From records to rows that a model can answer, each with an id of its own."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gemmule.api.front_ends import digest_of, sample_of
from gemmule.batch.index import Index, key_of
from gemmule.batch.readers.limits import check_columns
from gemmule.batch.readers.opening import open_table
from gemmule.batch.readers.records import Cells, ReadOptions, Record, Table, Wanted, column_name
from gemmule.batch.readers.text_file import is_undecoded
from gemmule.batch.template import Template
from gemmule.core.errors import OptionError, PromptError, UnsupportedError
from gemmule.core.notices import notices
from gemmule.messages.turns import Attachment, attached

COLUMN_ROWS = 100_000  # a column that the prompt needs is among the first so many rows
MEDIA = {"image": "images", "audio": "audio", "video": "videos"}  # each column's field of a row

_CAPABILITIES = {"image": "vision", "audio": "audio", "video": "video"}
_VERSION_1_SAMPLES = 4  # blocks of an image
_HALF_AN_EMOJI = re.compile("[\ud800-\udfff]")  # as JavaScript leaves in JSON when it cuts a string


@dataclass(frozen=True)
class Row:
    id: Any
    prompt: str = ""
    images: tuple[str | bytes, ...] = ()
    fault: str | None = None
    audio: tuple[str | bytes, ...] = ()  # only an embedder's rows have these two
    videos: tuple[str | bytes, ...] = ()

    @property
    def files(self) -> tuple[str | bytes, ...]:
        return (*self.images, *self.audio, *self.videos)

    @property
    def media(self) -> list[Attachment]:
        return attached(self.images, self.audio, self.videos)

    @property
    def size(self) -> int:
        """About its bytes in memory."""
        return len(self.prompt) + sum(map(len, self.files))

    def digest(self, is_version_1: bool = False) -> bytes:
        """Of what the model is asked. It stays the same when the files move."""
        digest = hashlib.blake2b(json.dumps([self.prompt, bool(self.fault)]).encode(), digest_size=8)
        for file in self.files:
            if isinstance(file, str) and not file.startswith("data:"):
                digest.update(sample_of(Path(file), _VERSION_1_SAMPLES) if is_version_1 else digest_of(Path(file)))
            elif is_version_1 or isinstance(file, str):
                digest.update(repr(file).encode())
            else:
                digest.update(hashlib.sha256(file).digest())
        return digest.digest()


def media_columns(capabilities: Collection[str]) -> list[str]:
    """The columns of files that a model gets."""
    taken = [name for name, needed in _CAPABILITIES.items() if needed in capabilities]
    return taken if "embedding" in capabilities else [name for name in taken if name == "image"]


class DataSet:
    """Making one reads the whole input once, so that what is wrong with it is known before any work.

    `media` are the columns of files that the model takes. `verbatim` leaves cells as they are, for jobs begun so.
    Examples for training bring `answers`, the further columns that they need, and their ids may repeat. A `table`
    is read in place of a file, and `path` then only names it.
    """

    def __init__(
        self,
        path: Path,
        prompt: str | None,
        options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
        *,
        media: Collection[str] = ("image",),
        embeds: bool = False,
        verbatim: bool = False,
        output: Path | None = None,
        answers: Collection[str] | None = None,
        table: Table | None = None,
    ) -> None:
        self.path = path
        self.embeds = embeds
        self.count = 0
        self._media = media
        self._answers = answers
        self._verbatim = verbatim
        self._is_older_job = options.is_older_job
        self._has_prompt = prompt is not None
        self._needs_text = prompt is not None or not embeds
        self._template = Template(("{text}" if embeds else "{prompt}") if prompt is None else prompt, verbatim)
        self._folder = (path if path.is_dir() else path.parent).absolute()
        optional = ("id", *(MEDIA if embeds else ["image"]), *self._template.doubtful)
        needed = (*self._template.columns, *(answers or ()))
        self._wanted = Wanted(needed, optional, media, text_is_optional=not self._needs_text)
        if verbatim and options.quotes is None:
            options = replace(options, quotes=True)
        self._table = table or open_table(path, self._wanted, options, output)
        self.columns: dict[str, str] = {}  # each one's own name, by `column_name`
        self.arrow_types = self._table.arrow_types
        self._stamps = self._stamps_now()
        self._with_images = 0
        self._with_gaps = 0  # rows in which a cell that the prompt needs is empty
        self._first_gap = ""
        self._numbers_clash = False
        self._survey()
        self._order_columns()
        self._check_columns()

    def __iter__(self) -> Iterator[Row]:
        return (self.row(row_id, record) for row_id, record in self.records(whole=False))

    @property
    def prompt_parts(self) -> tuple[str, ...]:
        return self._template.parts()

    def row(self, row_id: Any, record: Record) -> Row:
        try:
            return self._row(row_id, record)
        except PromptError as error:
            return Row(row_id, fault=f"{self.path.name}, {record.place}: {error}")

    def records(self, whole: bool) -> Iterator[tuple[Any, Record]]:
        """Each with its id. Unless they are `whole`, the columns that the model has no use for may be empty."""
        for number, record in enumerate(self._table.records(whole), 1):
            row_id = _own_id(record)
            if row_id is None:
                row_id = f"row {number}" if self._numbers_clash else number
            yield row_id, record

    def check_unchanged(self) -> None:
        if self._stamps != self._stamps_now():
            raise self.changed()

    def changed(self) -> PromptError:
        return PromptError(f"{self.path} changed while it was read. Run the same command again.")

    def _stamps_now(self) -> list[tuple[int, int]]:
        return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._table.files)]

    def _survey(self) -> None:
        first_fault = ""
        numbered = 0
        with closing(Index()) as ids:
            for self.count, record in enumerate(self._table.records(False), 1):  # noqa: B020
                row_id = _own_id(record)
                if row_id is None:
                    numbered += 1
                elif key_of(row_id) in ids and self._answers is None:
                    raise PromptError(
                        f"{self.path}, {record.place}: the id {row_id!r:.100} is used twice, so its answers could not "
                        "be told apart. Correct it, or rename the column to get row numbers."
                    )
                else:
                    ids[key_of(row_id)] = True
                self._survey_cells(record)
                if record.fault and not first_fault:
                    first_fault = f"{record.place}: {record.fault}"
                if self.count == COLUMN_ROWS and not self._could_be_answered():
                    break
            if 0 < numbered < self.count:
                own_ids = enumerate(map(_own_id, self._table.records(False)), 1)
                self._numbers_clash = any(key_of(number) in ids for number, own in own_ids if own is None)
        if not self.count:
            what = "images, texts or tables" if self.path.is_dir() else "rows"
            raise PromptError(f"{self.path} has no {what}. Check the path.")
        if not self.columns:
            raise PromptError(f"No row of {self.path} can be read; {first_fault or 'they have no columns.'}")

    def _could_be_answered(self) -> bool:
        """If not, the job is refused without reading on."""
        if not (self._needs_text and self._wanted.needed):
            return bool(self.columns)
        return self._wanted.is_met_by([*self.columns, *self._table.header])

    def _survey_cells(self, record: Record) -> None:
        check_columns(len(record.values), self.path)
        gap = None
        for name, value in record.values.items():
            plain = column_name(name)
            first = self.columns.setdefault(plain, name)
            if first != name and first in record.values:  # another column, and no other spelling
                self.columns[f"{name} "] = name
            self._with_images += plain == "image" and bool(value)
            if plain in self._template.columns and isinstance(value, str) and not value.strip():
                gap = gap or f"{name!r} on {record.place}"
        if gap:
            self._with_gaps += 1
            self._first_gap = self._first_gap or gap
        check_columns(len(self.columns), self.path)

    def _order_columns(self) -> None:
        """As in a header, though rows may lack its last columns, and one without a name may begin empty."""
        header = self._table.header
        if header:
            kept = (name for name, is_given in header.items() if is_given or column_name(name) in self.columns)
            self.columns = {column_name(name): name for name in kept}

    def _check_columns(self) -> None:
        template = self._template
        template.settle(self.columns, has_files=self._with_images > 0)
        is_images = self._table.is_images
        if self._with_images and "image" not in self._media:
            cure = "Use a vision model; a GGUF also needs --mmproj"
            if is_images or not template.columns:
                raise UnsupportedError(
                    f"The model does not accept images, and the rows have no text for the prompt. {cure}."
                )
            if "prompt" in self.columns and not (self._has_prompt or self.embeds or self._is_older_job):
                raise UnsupportedError(
                    f"The model does not accept images, and the prompts of {self.path} come with some. {cure}. "
                    'To send only the text, add --prompt "{prompt}".'
                )
            if "image" not in template.columns:
                notices.warning("The model does not accept images, so the column 'image' is ignored.")
        if is_images and not (self._has_prompt or self.embeds):
            raise OptionError('A folder of images needs --prompt, such as --prompt "caption en".')
        missing = [name for name in template.columns if name not in self.columns]
        if missing and (self._needs_text or not self.columns.keys() & self._media):
            cure = "Correct --prompt; {{ and }} give braces" if self._has_prompt else 'Name one: --prompt "{column}"'
            names = ", ".join(self.columns.values())[:500]
            raise PromptError(f"{self.path} has no column {missing[0]!r}. Its columns are: {names}. {cure}.")
        if self._with_gaps and self._has_prompt:
            notices.warning(
                "%s: a cell of the prompt is empty in %s of its rows, such as %s. "
                "If those rows hold totals or units, delete them.",
                self.path,
                f"{self._with_gaps:,}",
                self._first_gap,
            )
        if not (template.columns or self._has_files() or self._is_older_job):
            names = ", ".join(self.columns.values())[:500]
            raise OptionError(
                f"--prompt names no column in braces, so every row would get the same prompt. The columns are: {names}."
            )

    def _has_files(self) -> bool:
        return self._with_images > 0 or any(name in self.columns for name in self._media if name != "image")

    def _row(self, row_id: Any, record: Record) -> Row:
        if record.fault:
            raise PromptError(record.fault)
        cells = self.cells(record)
        if not (self._has_prompt or self.embeds) and isinstance(cells.get("prompt"), list | dict):
            raise PromptError("Its prompt must be text, not a list of messages or ids.")
        prompt = ""
        if self._needs_text or _is_set(cells.get("text")):
            texts = {name: _tidy(cells.get(name), record.is_typed) for name in self._template.columns}
            prompt = self._template.fill(cells if self._verbatim else texts)
        files: dict[str, Any] = {MEDIA[each]: files_in(each, cells.get(each), self._folder) for each in self._media}
        if is_undecoded(prompt):
            raise PromptError("It has bytes that are not text. Save the file as UTF-8.")
        if not (any(files.values()) or prompt.strip()):
            raise PromptError(f"Its {'prompt' if self._needs_text else 'text'} is empty.")
        has_cells = not self._template.columns or any(_is_set(cells.get(name)) for name in self._template.columns)
        if not (has_cells or any(files.values()) or self._is_older_job):
            raise PromptError("Every cell that the prompt uses is empty.")
        if not (any(files.values()) or self._template.columns) and self._with_images:
            raise PromptError("It has no image.")
        return Row(row_id, prompt, **files)

    def cells(self, record: Record) -> Cells:
        """The wanted ones, by `column_name`."""
        cells: Cells = {}
        for given, value in record.values.items():
            name = column_name(given)
            if name in cells:
                raise PromptError(f"It has two columns named {name!r}. Rename one.")
            if name in self._wanted:
                cells[name] = None if value != value else value  # pandas writes NaN for an empty cell
        return cells


def files_in(column: str, cell: Any, folder: Path) -> tuple[str | bytes, ...]:
    """A relative path starts at the data's folder, or else at the current one."""
    return tuple(_file(column, each, folder) for each in (cell if isinstance(cell, list) else [cell]) if _is_set(each))


def _file(column: str, value: Any, folder: Path) -> str | bytes:
    if isinstance(value, dict):  # as Hugging Face's data sets store one
        value = value.get("bytes") or value.get("path")
    if not isinstance(value, str | bytes):
        raise PromptError(f"Its {column} must be a path, not {value!r:.100}.")
    if isinstance(value, bytes) or value.startswith(("data:", "http://", "https://")):
        return value
    spellings = dict.fromkeys((value, value.strip(), value.strip().replace("\\", "/")))
    try:
        paths = [place / Path(name).expanduser() for place in (folder, Path.cwd()) for name in spellings]
        return str(next((path for path in paths if path.exists()), paths[0]))
    except (OSError, RuntimeError) as error:
        raise PromptError(f"Its {column} {value!r:.100} cannot be opened: {error}"[:400]) from None


def _tidy(value: Any, is_typed: bool) -> Any:
    """Without the differences that a reader cannot see and a tokenizer can."""
    if not isinstance(value, str):
        return value
    text = _HALF_AN_EMOJI.sub("\ufffd", value)
    return unicodedata.normalize("NFC", text.strip(" ") if is_typed and "\n" not in text else text)


def _is_set(value: Any) -> bool:
    return value is not None and not (isinstance(value, str) and not value.strip())


def _own_id(record: Record) -> Any:
    """Dates and decimals, which JSON lacks, become text."""
    value = next((value for name, value in record.values.items() if column_name(name) == "id"), None)
    if not _is_set(value):
        return None
    if type(value) in (str, int):
        return value.strip() if record.is_typed and isinstance(value, str) else value
    with suppress(ValueError, RecursionError):
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    return None
