"""What an encoder gave lately, by a digest of its input. A chat brings the same media back at every turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

CACHE_BYTES = 256 << 20


class FeatureCache:
    def __init__(self) -> None:
        self._rows: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def get(self, inputs: Iterable[NDArray[Any]], encode: Callable[[], NDArray[np.float32]]) -> NDArray[np.float32]:
        digest = hashlib.sha256()
        for array in inputs:
            digest.update(repr(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        key = digest.digest()
        with self._lock:  # a second request for the same input waits for the first
            if key not in self._rows:
                self._rows[key] = encode()
                self._rows[key].flags.writeable = False
            self._rows.move_to_end(key)
            while len(self._rows) > 1 and sum(rows.nbytes for rows in self._rows.values()) > CACHE_BYTES:
                self._rows.popitem(last=False)
            return self._rows[key]
