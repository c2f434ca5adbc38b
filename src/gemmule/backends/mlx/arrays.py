"""Between NumPy and MLX, and the fusing of small functions."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

WORKING_BYTES = 128 << 20  # of one temporary


def has_gpu() -> bool:
    return mx.default_device() == mx.Device(mx.gpu)


def put(array: NDArray[Any]) -> mx.array:
    """MLX would keep a view's strides, and with them all the bytes in between."""
    return mx.array(np.ascontiguousarray(array, np.int32 if array.dtype == np.int64 else None))


def fetched(x: mx.array) -> NDArray[np.float32]:
    """Host and GPU share their memory, so this is no copy."""
    x = mx.contiguous(x)
    mx.eval(x)  # an error inside NumPy's conversion would end the process
    return np.asarray(x)


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """An elementwise function as one kernel on a GPU. The CPU build would need a C++ compiler for that."""
    compiled = mx.compile(function, shapeless=True)

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return (compiled if has_gpu() else function)(*arguments, **keywords)

    return call
