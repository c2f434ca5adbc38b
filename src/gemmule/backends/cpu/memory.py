"""Large zeroed arrays whose pages cost nothing until they are touched."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from gemmule.core.errors import OutOfMemoryError

HUGE_PAGE = 2 << 20


def allocate(byte_count: int) -> NDArray[np.uint8]:
    """Aligned to a page. Large arrays get huge pages where the system has them, which speeds up streaming."""
    alignment = HUGE_PAGE if byte_count >= HUGE_PAGE else 1
    size = max(1, byte_count) + alignment - 1
    try:
        region = mmap.mmap(-1, size) if sys.platform == "win32" else mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(
            f"The system refused {byte_count / 1e9:.2f} GB of memory ({error}). "
            "Raise this process's limit, or use a smaller model or context."
        ) from error
    if alignment > 1 and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(region, np.uint8)
    start = -array.ctypes.data % alignment
    return array[start : start + byte_count]
