"""The sampler's one costly pass. NumPy's exp over 262,144 logits takes 4% of a small model's step."""

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels import rows
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.plan import Call, Plan


class Exponentials:
    """For one thread at a time. A result is valid until the next call."""

    def __init__(self, compiler: Compiler, most: int) -> None:
        self._values = np.zeros(padded(most), np.float32)
        self._count = np.zeros(1, np.int64)
        self._slope = np.zeros(1, np.float32)
        # On one thread: the sampler reads the result next, from this core's cache.
        self._plan = Plan(compiler, 1, [Call(Kernel.of(rows.exponentiate), (self._values, self._slope, self._count))])

    def __call__(self, logits: NDArray[np.float32], top: float, slope: float) -> NDArray[np.float32]:
        """exp((logits - top) · slope)."""
        values = np.subtract(logits, np.float32(top), out=self._values[: len(logits)])
        self._slope[0], self._count[0] = slope, len(logits)
        self._plan.run()
        return values
