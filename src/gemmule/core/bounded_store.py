"""Values in memory, of which the least recently used leave first."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")


class BoundedStore(Generic[Value]):
    """For one thread at a time."""

    def __init__(self, most_values: int, most_bytes: int) -> None:
        self.most_values = most_values
        self.most_bytes = most_bytes
        self._entries: OrderedDict[str, tuple[Value, int]] = OrderedDict()
        self._bytes = 0

    def put(self, key: str, value: Value, size: int) -> None:
        self.remove(key)
        self._entries[key] = (value, size)
        self._bytes += size
        while len(self._entries) > self.most_values or self._bytes > self.most_bytes:
            self.remove(next(iter(self._entries)))

    def get(self, key: str) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def remove(self, key: str) -> None:
        _, size = self._entries.pop(key, (None, 0))
        self._bytes -= size

    def __iter__(self) -> Iterator[Value]:
        return (value for value, _ in self._entries.values())
