"""bfloat16, which NumPy lacks."""

import numpy as np
from numpy.typing import NDArray


def encode(values: NDArray[np.floating]) -> NDArray[np.uint16]:
    """To nearest, ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return (np.where(np.isnan(values), 0x7FC00000, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def decode(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)
