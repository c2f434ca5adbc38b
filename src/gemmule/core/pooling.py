"""How an embedder makes one vector of an input's hidden states, and the prompts that it was trained with."""

from dataclasses import dataclass
from typing import Literal

MAX_DENSE_LAYERS = 4


@dataclass(frozen=True)
class DenseSpec:
    size: int
    bias: bool = False
    tanh: bool = False


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    mode: Literal["mean", "first", "last"] = "mean"
    includes_prompt: bool = True  # whether the prompt's tokens are pooled too
    dense: tuple[DenseSpec, ...] = ()
    prompts: tuple[tuple[str, str], ...] = ()  # each after its name
    default_prompt: str | None = None  # a name

    def size(self, hidden_size: int) -> int:
        return self.dense[-1].size if self.dense else hidden_size

    def weight_shapes(self, hidden_size: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        width = hidden_size
        for index, layer in enumerate(self.dense):
            shapes[f"dense.{index}"] = (layer.size, width)
            if layer.bias:
                shapes[f"dense.{index}.bias"] = (layer.size,)
            width = layer.size
        return shapes


def is_dense(weight: str) -> bool:
    return weight.startswith("dense.")
