"""Matmuls that read packed weights, in Triton. They have run in its interpreter, and never on a GPU.

A launch depends on shapes alone, is not autotuned and uses no atomics, so a graph can replay it.
"""

from functools import partial

import torch

from gemmule.backends.torch.attention import WORKING_BYTES
from gemmule.backends.torch.cuda import tiled_product, vector_product
from gemmule.backends.torch.cuda.unpacking import expansion
from gemmule.backends.torch.fallbacks import Fallbacks
from gemmule.backends.torch.matmuls import Matmuls
from gemmule.backends.torch.packed import Matrix, PackedMatrix

VECTOR_TOKENS = 4  # up to here, tensor cores would mostly multiply padding
TILED_TOKENS = 256  # beyond, expanding a slab once for cuBLAS is cheaper than unpacking it for each tile
UNPACKING = "Triton's unpacking"


def _products(x: torch.Tensor, matrix: PackedMatrix, rows: int, owners: torch.Tensor | None) -> torch.Tensor:
    products = vector_product.products if x.shape[1] <= VECTOR_TOKENS else tiled_product.products
    return products(x, matrix, rows, owners)


def _kernel_for(tokens: int) -> str:
    return "Triton's vector product" if tokens <= VECTOR_TOKENS else "Triton's tiled matmul"


class TritonMatmuls(Matmuls):
    """A kernel that fails is turned off for that layout alone."""

    def __init__(self, fallbacks: Fallbacks) -> None:
        self._run = fallbacks.run

    def product(self, x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
        plain = partial(super().product, x, matrix)
        if not isinstance(matrix, PackedMatrix) or not 0 < len(x) <= TILED_TOKENS:
            return plain()
        return self._run(
            _kernel_for(len(x)), lambda: _products(x[None], matrix, len(matrix), None)[0], plain, matrix.layout
        )

    def chosen_products(self, tiles: torch.Tensor, matrix: Matrix, count: int, owners: torch.Tensor) -> torch.Tensor:
        plain = partial(super().chosen_products, tiles, matrix, count, owners)
        if not isinstance(matrix, PackedMatrix):
            return plain()
        kernel = partial(_products, tiles, matrix, len(matrix) // count, owners)
        return self._run(_kernel_for(tiles.shape[1]), kernel, plain, matrix.layout)

    def rows(self, matrix: Matrix, ids: torch.Tensor) -> torch.Tensor:
        plain = partial(super().rows, matrix, ids)
        if not isinstance(matrix, PackedMatrix) or not len(ids):
            return plain()
        return self._run(UNPACKING, partial(expansion, matrix, ids.contiguous(), torch.float32), plain, matrix.layout)

    def _expanded(self, matrix: PackedMatrix) -> torch.Tensor:
        kernel, plain = partial(expansion, matrix, None, matrix.dtype), partial(super()._expanded, matrix)
        return self._run(UNPACKING, kernel, plain, matrix.layout)

    def _slab_values(self, x: torch.Tensor) -> int:
        return int(WORKING_BYTES // x.element_size())

    def check(self, matrix: PackedMatrix) -> None:
        """Turn off each kernel that disagrees with PyTorch's own ops on a few rows: such a fault would be silent."""
        matrix = matrix[:16]
        columns, bound = matrix.shape[1], 0.03 * matrix.values().norm(dim=1)  # far above bfloat16's rounding

        def compare(tokens: int) -> None:
            x = torch.arange(tokens * columns, device=bound.device).view(tokens, columns).sin()
            if not bool(((self.product(x, matrix) - Matmuls().product(x, matrix)).abs() <= bound).all()):
                raise ArithmeticError(f"a matmul of {tokens} by {columns} gave wrong results")

        for tokens in (1, VECTOR_TOKENS + 1, TILED_TOKENS, TILED_TOKENS + 1):
            name = _kernel_for(tokens) if tokens <= TILED_TOKENS else UNPACKING
            self._run(name, partial(compare, tokens), lambda: None, matrix.layout)
