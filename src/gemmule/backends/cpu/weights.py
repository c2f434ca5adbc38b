"""Loading weights into the layouts that the kernels read."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels import packing
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import BAND, LAYOUTS, STRIP, Layout, padded
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.plan import Call, Plan
from gemmule.codecs.tensor import Tensor
from gemmule.spec import LORA_DOWN, LORA_UP, VISION

CONVERSIONS = tuple(packing.ENCODERS)


@dataclass(frozen=True)
class Matrix:
    layout: Layout
    rows: int
    strips: int
    packed: NDArray[np.uint8]

    @property
    def bands(self) -> int:
        return padded(self.rows) // BAND


@dataclass(frozen=True)
class Weights:
    matrices: dict[str, Matrix]
    vectors: dict[str, NDArray[np.float32]]  # padded with zeros to whole strips


def loaded_format(name: str, tensor: Tensor, quantize: str | None) -> str:
    """Small, sensitive matrices keep their precision, and the image encoder at least eight bits."""
    if quantize is None or name.endswith((LORA_DOWN, LORA_UP, VISION + "patches", VISION + "positions")):
        return tensor.format.name
    return "q8_0" if quantize == "q4_0" and name.startswith(VISION) else quantize


def loaded_bytes(tensors: Mapping[str, Tensor], quantize: str | None) -> dict[str, int]:
    """The memory that each tensor takes once it is loaded. One that has two names counts under the first."""
    sizes = {}
    for name in {id(tensor): name for name, tensor in reversed(list(tensors.items()))}.values():
        tensor = tensors[name]
        strips, layout = padded(tensor.shape[-1]) // STRIP, LAYOUTS[loaded_format(name, tensor, quantize)]
        sizes[name] = strips * (
            STRIP * 4 if len(tensor.shape) == 1 else padded(tensor.rows) // BAND * layout.strip_bytes
        )
    return sizes


def load_weights(tensors: Mapping[str, Tensor], quantize: str | None, compiler: Compiler, threads: int) -> Weights:
    """Matrices lie one after another in the given order, so that prefetching runs on from each into the next."""
    sizes = loaded_bytes(tensors, quantize)
    arena = allocate(sum(padded(size, 64) for name, size in sizes.items() if len(tensors[name].shape) == 2))
    weights, matrices = Weights({}, {}), dict[int, Matrix]()
    for name, tensor in tensors.items():
        columns = tensor.shape[-1]
        if len(tensor.shape) == 1:
            weights.vectors[name] = np.zeros(padded(columns), np.float32)
            weights.vectors[name][:columns] = tensor.values()
            continue
        if name in sizes:
            packed, arena = arena[: sizes[name]], arena[padded(sizes[name], 64) :]
            layout = LAYOUTS[loaded_format(name, tensor, quantize)]
            matrices[id(tensor)] = Matrix(layout, tensor.rows, padded(columns) // STRIP, packed)
            _fill(matrices[id(tensor)], tensor, compiler, threads)
        weights.matrices[name] = matrices[id(tensor)]
    return weights


def _fill(matrix: Matrix, tensor: Tensor, compiler: Compiler, threads: int) -> None:
    stored = LAYOUTS[tensor.format.name]
    pack, blocks = Kernel.of(packing.pack, layout=stored), matrix.strips // stored.strips
    for first_row, slab in tensor.slabs(BAND):
        if missing := blocks * stored.block_bytes - slab.shape[1]:
            slab = np.pad(slab, ((0, 0), (0, missing)))
        bands, band_bytes = padded(len(slab)) // BAND, matrix.strips * matrix.layout.strip_bytes
        out = matrix.packed[first_row // BAND * band_bytes :][: bands * band_bytes]
        if stored == matrix.layout:
            calls = [Call(pack, (slab, out, len(slab), blocks))]
        else:
            between = allocate(bands * matrix.strips * stored.strip_bytes)
            convert = Kernel.of(packing.convert, old=stored, new=matrix.layout)
            calls = [
                Call(pack, (slab, between, len(slab), blocks)),
                Call(convert, (between, out, bands, matrix.strips)),
            ]
        Plan(compiler, threads, calls).run()
