"""Stored rows in another number format, through the kernels that convert weights while loading."""

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels import packing
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import BAND, LAYOUTS, STRIP, padded
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.plan import Call, Plan
from gemmule.backends.cpu.weights import packing_calls
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.recoding import Recoder
from gemmule.codecs.tensor import Tensor


def recoder(compiler: Compiler, threads: int) -> Recoder:
    def convert_rows(tensor: Tensor, start: int, stop: int, name: str) -> NDArray[np.uint8]:
        layout = LAYOUTS[name]
        strips = padded(tensor.shape[-1]) // STRIP
        rows = stop - start
        packed = allocate(padded(rows) // BAND * strips * layout.strip_bytes)
        out = allocate(rows * strips * layout.block_bytes).reshape(rows, -1)
        calls = packing_calls(tensor, tensor.read_rows(start, stop), packed, layout, apply_scale=True)
        Plan(
            compiler, threads, [*calls, Call(Kernel.of(packing.unpack, layout=layout), (packed, out, rows, strips))]
        ).run()
        return out[:, : FORMATS[name].byte_count(tensor.shape[-1])]

    return Recoder(convert_rows)
