"""The sampler's one costly pass. NumPy's exp over a Gemma vocabulary takes 4% of a small model's step."""

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels import rows
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.plan import Call, Plan


class Exponentials:
    """For one thread at a time. A result is valid until the next call."""

    def __init__(self, compiler: Compiler, threads: int, most: int) -> None:
        self._values, self._count = np.zeros(padded(most), np.float32), np.zeros(1, np.int64)
        self._plan = Plan(compiler, threads, [Call(Kernel.of(rows.exponentiate), (self._values, self._count))])

    def __call__(self, exponents: NDArray[np.float32]) -> NDArray[np.float32]:
        values = self._values[: len(exponents)]
        values[:], self._count[0] = exponents, len(exponents)
        self._plan.run()
        return values
