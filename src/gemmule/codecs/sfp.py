"""SFP, gemma.cpp's one-byte float: a sign, and three fraction bits from 2^-7 up or two below."""

import numpy as np
from numpy.typing import NDArray

LARGEST = 1.875

_CODES = np.arange(128)
_MAGNITUDES = np.where(
    _CODES < 64, (1 + _CODES % 4 / 4) * 2.0 ** (_CODES // 4 - 23), (1 + _CODES % 8 / 8) * 2.0 ** (_CODES // 8 - 15)
) * (_CODES > 0)
VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(np.float32)


def _code_table() -> NDArray[np.uint8]:
    """By a float's top 15 bits. gemma.cpp drops the others before it rounds, so this is not the nearest value."""
    top = np.arange(1 << 14)
    dropped = np.where(top >= (127 - 7) << 6, 3, 4)
    rounded = (top + (1 << dropped - 1) - 1 + (top >> dropped & 1)) >> dropped << dropped
    codes = np.where(rounded >= (127 - 7) << 6, (rounded >> 3) - ((127 - 15) << 3), (rounded >> 4) - ((127 - 23) << 2))
    codes = np.where(codes < 0, 0, np.clip(codes, 1, 127))
    return np.concatenate([codes, np.where(codes > 0, codes | 128, 0)]).astype(np.uint8)


_CODE_OF = _code_table()


def scale_for(largest_magnitude: float) -> float:
    return float(np.float32(largest_magnitude) / np.float32(LARGEST)) if largest_magnitude > LARGEST else 1.0


def encode(values: NDArray[np.float32], scale: float = 1.0) -> NDArray[np.uint8]:
    """Magnitudes past the largest saturate."""
    if scale != 1:
        values = values * (np.float32(1) / np.float32(scale))
    return _CODE_OF.take(np.ascontiguousarray(values).view(np.uint32) >> 17, mode="clip")


def decode(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return VALUES.take(codes, mode="clip")
