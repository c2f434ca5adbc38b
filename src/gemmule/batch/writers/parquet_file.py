"""Parquet, a few rows at a time."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gemmule.batch.readers.parquet_file import import_pyarrow
from gemmule.batch.readers.records import as_text

BATCH_BYTES = 256 << 10  # of Python's objects, which take several times the room of Arrow's
GROUP_BYTES = 4 << 20

_LARGE = "a whole number that a float would round"

Rows = Iterable[Sequence[Any]]


def write_parquet(path: Path, names: Sequence[str], known: Sequence[Any], read: Callable[[], Rows]) -> None:
    """`known` has, for each column, its Arrow type, the Python type that it should have, or None."""
    pyarrow = import_pyarrow("Writing Parquet")
    types = _types(pyarrow, known, read())
    schema = pyarrow.schema(zip(map(_text, names), types, strict=True))
    is_text = [kind == pyarrow.string() for kind in types]
    group: list[Any] = []
    group_bytes = 0
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for rows in _batches(read()):
            columns = zip(zip(*rows, strict=True), is_text, strict=True)
            arrays = [list(map(_text, values)) if as_strings else values for values, as_strings in columns]
            group.append(pyarrow.record_batch(arrays, schema=schema))
            group_bytes += group[-1].nbytes
            if group_bytes > GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(group))
                group.clear()
                group_bytes = 0
        if group:
            writer.write_table(pyarrow.Table.from_batches(group))


def _types(pyarrow: Any, known: Sequence[Any], rows: Rows) -> list[Any]:
    """A column whose values have no one type is text, in which objects are JSON."""
    types: dict[object, Any] = {
        str: pyarrow.string(),
        bool: pyarrow.bool_(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
    }
    types |= {datetime.date: pyarrow.date32(), datetime.datetime: pyarrow.timestamp("us"), bytes: pyarrow.binary()}
    types[_LARGE] = pyarrow.int64()
    seen = {index: {kind} - {None} for index, kind in enumerate(known) if not isinstance(kind, pyarrow.DataType)}
    for row in rows:
        for index, kinds in seen.items():
            kinds.update(_kinds(row[index]))

    def type_of(kinds: set[Any]) -> Any:
        if kinds and all(isinstance(kind, tuple) for kind in kinds):
            item = type_of({kind[0] for kind in kinds if kind})
            return item and pyarrow.list_(item)
        if kinds in ({int, float}, {int, _LARGE}):
            kinds = kinds - {int}
        return types.get(next(iter(kinds))) if len(kinds) == 1 else None

    return [(type_of(seen[index]) or pyarrow.string()) if index in seen else kind for index, kind in enumerate(known)]


def _kinds(value: Any) -> set[Any]:
    """Those of a list's items are in tuples."""
    if isinstance(value, list):
        return {(), *((_kind(item),) for item in value if item is not None)}
    return set() if value is None or value != value else {_kind(value)}


def _kind(value: Any) -> object:
    if type(value) is int and abs(value) > 2**53:
        return _LARGE if abs(value) < 2**63 else object
    return object if isinstance(value, str) and _text(value) != value else type(value)


def _text(value: Any) -> str | None:
    return None if value is None else as_text(value).encode(errors="backslashreplace").decode()


def _batches(rows: Rows) -> Iterator[list[Sequence[Any]]]:
    batch: list[Sequence[Any]] = []
    size = 0
    for row in rows:
        batch.append([None if value != value else value for value in row])
        size += _size(row)
        if size > BATCH_BYTES:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return sum(map(_size, value))
    return 32 + (len(value) if isinstance(value, str | bytes) else 0)
