"""What a model is: its sizes and its choices of mathematics, free of any file format or family name."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["gelu_tanh", "gelu", "silu"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class RopeSpec:
    """Rotary positions. Dimension i of a head turns with dimension i + head_size / 2."""

    base: float
    linear_factor: float = 1.0
    divisors: tuple[float, ...] | None = None  # one per frequency, for scaling that depends on wavelength


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: RopeSpec
    window: int | None = None  # counts the current token
    soft_cap: float | None = None
    qk_norm: bool = False
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp_size: int
    activation: Activation
    output_norms: bool = False  # attention's and the MLP's results are normalised before they join the residual
    mlp_bias: bool = False

    def weight_shapes(self, hidden: int) -> dict[str, Shape]:
        attention = self.attention
        queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
        projections = {
            "query": (queries, hidden),
            "key": (keys, hidden),
            "value": (keys, hidden),
            "attention_out": (hidden, queries),
        }
        mlp = {"gate": (self.mlp_size, hidden), "up": (self.mlp_size, hidden), "down": (hidden, self.mlp_size)}
        shapes: dict[str, Shape] = {"attention_norm": (hidden,), "mlp_norm": (hidden,), **projections, **mlp}
        for matrices, biased in ((projections, attention.bias), (mlp, self.mlp_bias)):
            if biased:
                shapes |= {f"{name}.bias": shape[:1] for name, shape in matrices.items()}
        if attention.qk_norm:
            shapes |= {"query_norm": (attention.head_size,), "key_norm": (attention.head_size,)}
        if self.output_norms:
            shapes |= {"attention_out_norm": (hidden,), "mlp_out_norm": (hidden,)}
        return shapes


@dataclass(frozen=True)
class ModelSpec:
    vocabulary_size: int  # rows of the embedding table; the tokenizer may have more tokens or fewer
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    context: int
    norm_epsilon: float
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    tied_head: bool = True

    def weight_shapes(self) -> dict[str, Shape]:
        """Every weight by its name inside gemmule. Matrices are [outputs, inputs]; norms are plain multipliers."""
        table = (self.vocabulary_size, self.hidden_size)
        shapes: dict[str, Shape] = {"embedding": table}
        for index, layer in enumerate(self.layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.weight_shapes(self.hidden_size).items()}
        shapes["final_norm"] = (self.hidden_size,)
        if not self.tied_head:
            shapes["head"] = table
        return shapes

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The distinct attention windows. Layers with the same window share one pool of cache pages."""
        return tuple(dict.fromkeys(layer.attention.window for layer in self.layers))
