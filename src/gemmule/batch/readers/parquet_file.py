"""Parquet, through pyarrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemmule.batch.readers.records import Record, Table, Wanted, column_name
from gemmule.core.errors import PromptError, missing_extra

BATCH_ROWS = 256
BATCH_BYTES = 8 << 20  # a row may hold a photo


def import_pyarrow(what: str) -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra(what, "parquet", error.name) from None
    return pyarrow


def open_parquet(path: Path, wanted: Wanted) -> Table:
    with _opened(path) as file:
        types = {each.name: each.type for each in file.schema_arrow}
    used = [name for name in types if column_name(name) in wanted] or list(types)[:1]
    return Table(lambda whole: _records(path, list(types), list(types) if whole else used), (path,), types)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pyarrow = import_pyarrow("Reading Parquet")
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise PromptError(f"{path} is a damaged Parquet file: {str(error).strip()} Write it again.") from error


def _records(path: Path, names: list[str], used: list[str]) -> Iterator[Record]:
    with _opened(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES // max(1, row_bytes)))
        batches = file.iter_batches(batch_rows, columns=used, use_threads=False)
        for number, values in enumerate((row for batch in batches for row in _rows(batch, path)), 1):
            yield Record(f"row {number}", dict.fromkeys(names) | values)


def _rows(batch: Any, path: Path) -> Any:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:  # nanoseconds without pandas, or a year past 9999
        raise PromptError(f"{path} has a value that Python cannot hold: {error}") from error
