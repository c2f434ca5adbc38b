"""How much an error in each matrix changes the model's predictions, measured by adding noise."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gemmule.core.logits import kl_divergences
from gemmule.quantization.feedback import Floats
from gemmule.quantization.ops import Reading, TextOps

_NOISE = 0.03  # of the weights' RMS: small enough that the KL divergence grows with its square
_DEPTHS = 4  # runs of layers, within which the matrices of a kind are measured together
_PROBES = 2
_PROBE_TOKENS = 128


def sensitivities(reading: Reading, mean_squares: Mapping[str, float]) -> dict[str, float]:
    """For each matrix in `mean_squares`, the mean KL divergence for a squared error as large as its weights."""
    windows = reading.windows
    probes = [windows[len(windows) * part // _PROBES][:_PROBE_TOKENS] for part in range(_PROBES)]
    groups = defaultdict(list)
    for name in mean_squares:
        groups[_group_of(name, len(reading.checkpoint.spec.layers))].append(name)

    def logits(noisy: Collection[str]) -> Floats:
        spreads = {name: _NOISE * mean_squares[name] ** 0.5 for name in noisy}
        return _NoisyOps(replace(reading, windows=probes), spreads).run()

    exact = logits(())
    result: dict[str, float] = {}
    for done, names in enumerate(groups.values(), 1):
        divergence = float(kl_divergences(exact, logits(names)).mean())
        result |= dict.fromkeys(names, divergence / _NOISE**2 / len(names))
        reading.progress("Choosing types", done / len(groups))
    return result


def _group_of(name: str, layers: int) -> tuple[str, int]:
    if not name.startswith("layers."):
        return name, 0
    _, index, kind = name.split(".")
    return kind.replace("gate", "up"), int(index) * _DEPTHS // layers


class _NoisyOps(TextOps):
    def __init__(self, reading: Reading, spreads: Mapping[str, float]) -> None:
        super().__init__(reading)
        self._spreads = spreads
        self._random = np.random.default_rng(0)

    def multiply(self, x: Floats, matrices: Sequence[str], expert: int | None = None) -> list[Floats]:
        products = super().multiply(x, matrices, expert)
        for product, name in zip(products, matrices, strict=True):
            if name in self._spreads and len(x):
                # Error feedback cancels the error along what all inputs have in common.
                lengths = np.linalg.norm(x - np.median(x, axis=0), axis=1, keepdims=True)
                product += self._noise(product, name) * lengths
        return products

    def stored_rows(self, table: str) -> Floats:
        rows = super().stored_rows(table)
        return rows + self._noise(rows, table) if table in self._spreads else rows

    def _noise(self, like: Floats, matrix: str) -> Floats:
        return self._random.standard_normal(like.shape, np.float32) * np.float32(self._spreads[matrix])
