"""The operations that a network is made of. A backend runs them; an exporter writes them down.

`Rows` holds a float32 vector per token or patch. Weights go by their names in `ModelSpec.weight_shapes`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gemmule.spec import Activation, RopeSpec

Rows = TypeVar("Rows")


class Ops(ABC, Generic[Rows]):
    """The methods that are not abstract are compositions, which a backend replaces where fusing pays."""

    @abstractmethod
    def linear(self, x: Rows, matrix: str) -> Rows:
        """x · matrixᵀ, plus the matrix's bias and low-rank update if it has them."""

    @abstractmethod
    def rms_norm(self, x: Rows, weight: str) -> Rows: ...

    @abstractmethod
    def add(self, x: Rows, y: Rows) -> Rows: ...

    @abstractmethod
    def activate(self, x: Rows, activation: Activation, times: Rows | None = None) -> Rows:
        """activation(x) · times. It may overwrite x."""

    def project(self, x: Rows, matrices: Sequence[str]) -> list[Rows]:
        return [self.linear(x, matrix) for matrix in matrices]


class DecoderOps(Ops[Rows]):
    @abstractmethod
    def embed(self, table: str, scale: float) -> Rows:
        """The step's inputs: a token's row of the table times `scale`, or its given embedding as it is."""

    @abstractmethod
    def attention(self, query: Rows, key: Rows, value: Rows, layer: int, norms: tuple[str, str] | None) -> Rows:
        """Normalise each query and key head by `norms`, rotate them, extend the layer's cache and attend to it."""

    @abstractmethod
    def wanted_rows(self, x: Rows) -> Rows:
        """The rows of the tokens whose logits were asked for."""

    @abstractmethod
    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """cap · tanh(x / cap). It may overwrite x."""

    def gated_mlp(self, x: Rows, gate: str, up: str, down: str, activation: Activation) -> Rows:
        gates, ups = self.project(x, (gate, up))
        return self.linear(self.activate(gates, activation, times=ups), down)

    def add_norm(self, residual: Rows, update: Rows, update_norm: str | None, next_norm: str) -> tuple[Rows, Rows]:
        """Add an update to the residual stream. Returns the new stream, and its norm for the next block."""
        residual = self.add(residual, self.rms_norm(update, update_norm) if update_norm else update)
        return residual, self.rms_norm(residual, next_norm)


class VisionOps(Ops[Rows]):
    @abstractmethod
    def patches(self) -> Rows:
        """The image, a row per patch in reading order, each as [channel][y][x]."""

    @abstractmethod
    def table(self, name: str) -> Rows:
        """A weight that has a row for each patch."""

    @abstractmethod
    def layer_norm(self, x: Rows, weight: str) -> Rows: ...

    @abstractmethod
    def open_attention(self, query: Rows, key: Rows, value: Rows) -> Rows:
        """Every patch sees every other."""

    @abstractmethod
    def merge_patches(self, x: Rows, side: int, average: bool) -> Rows:
        """One row for each square of side² neighbouring patches: their mean, or all of them in reading order."""


def rope_frequencies(rope: RopeSpec, head_size: int) -> NDArray[np.float32]:
    """Radians per position, rounded to float32 at the same steps as in transformers."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    wavelengths = (rope.base ** exponents.astype(np.float64)).astype(np.float32)
    divisors = np.asarray(rope.divisors or 1.0, np.float32) * np.float32(rope.linear_factor)
    return np.asarray(1 / wavelengths / divisors, np.float32)
