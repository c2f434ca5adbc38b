"""Gemma 4's spec from the sizes that a file gives, and its stored tensors in the spec's terms."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gemmule.checkpoints.families import MAX_HEAD_SIZE
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor, stacked
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import (
    CLAMPS,
    IMAGE_BUDGETS,
    Activation,
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    ModelSpec,
    RopeSpec,
    VisionSpec,
)

USUAL_BUDGET = 280
NO_BOUND = 3e38  # in place of infinity, which writers take for damage


@dataclass(frozen=True)
class LayerSizes:
    window: int | None
    head_size: int
    kv_heads: int
    mlp_size: int
    rope: RopeSpec
    key_as_value: bool


def build_spec(
    source: Settings,
    sizes: Sequence[LayerSizes],
    *,
    vocabulary_size: int,
    hidden_size: int,
    heads: int,
    shared_layers: int,
    experts: ExpertsSpec | None,
    input_size: int,
    table_rows: int,
    pad_token: int,
    activation: Activation,
    bias: bool,
    context: int,
    norm_epsilon: float,
    logit_cap: float | None,
    tied_head: bool,
) -> ModelSpec:
    def invalid(what: str) -> ModelFileError:
        return ModelFileError(f"{source.path} gives {what}. Correct the file, or download it again.")

    if experts and experts.chosen > experts.count:
        raise invalid(f"each token {experts.chosen} of {experts.count} experts")
    if input_size and pad_token >= table_rows:
        raise invalid(f"the pad token {pad_token}, for a table of {table_rows} rows")
    own = max(0, len(sizes) - shared_layers)
    last_of_kind, layers = {layer.window: index for index, layer in enumerate(sizes[:own])}, []
    for index, layer in enumerate(sizes):
        if heads % layer.kv_heads or layer.head_size % 2:
            raise invalid(f"layer {index} {heads} query heads and {layer.kv_heads} others, of size {layer.head_size}")
        reads = last_of_kind.get(layer.window) if index >= own else None
        shape = (layer.kv_heads, layer.head_size)
        if index >= own and (reads is None or shape != (sizes[reads].kv_heads, sizes[reads].head_size)):
            raise invalid(f"layer {index} no earlier one of its kind to share keys and values with")
        attention = AttentionSpec(
            *(heads, layer.kv_heads, layer.head_size, 1.0, layer.rope, layer.window),
            qk_norm=True,
            bias=bias,
            blocks="inside" if layer.window else "ignored",
            value_norm=True,
            key_as_value=layer.key_as_value and reads is None,
            reads_layer=reads,
        )
        layers.append(LayerSpec(attention, layer.mlp_size, activation, True, False, experts, input_size, gain=True))
    spec = ModelSpec(vocabulary_size, hidden_size, tuple(layers), context, norm_epsilon, math.sqrt(hidden_size))
    spec = replace(spec, logit_cap=logit_cap, tied_head=tied_head)
    return replace(spec, layer_table_rows=table_rows, pad_token=pad_token) if input_size else spec


def shared_layers(spec: ModelSpec) -> int:
    return sum(layer.attention.reads_layer is not None for layer in spec.layers)


def unused_weights(spec: ModelSpec) -> list[str]:
    """What files may hold for the layers that share another's keys and values."""
    sharing = (index for index, layer in enumerate(spec.layers) if layer.attention.reads_layer is not None)
    return [f"layers.{i}.{name}" for i in sharing for name in ("key", "value", "key_norm", "key.bias", "value.bias")]


def vision_spec(
    source: Settings, patch_size: int, merge: int, width: int, epsilon: float, positions: int
) -> VisionSpec:
    """The direct design, which the rotary one adds its layers to."""
    if patch_size * merge > 256:
        raise source.unsupported(f"image tokens of {patch_size * merge} pixels a side", "Check the file's sizes.")
    side = math.isqrt(USUAL_BUDGET) * patch_size * merge
    return VisionSpec(side, patch_size, width, 0, 0, 0, epsilon, "gelu_tanh", "linear", merge, "direct", positions)


def checked_rotary(source: Settings, spec: VisionSpec) -> VisionSpec:
    if spec.heads % spec.kv_heads or spec.head_size % 4 or spec.head_size > MAX_HEAD_SIZE:
        raise source.unsupported(f"an image encoder of this shape ({spec})", "Check the file's sizes.")
    return replace(spec, design="rotary", projector="pool")


def checked_budget(source: Settings, key: str) -> int:
    if (budget := source.size(key, USUAL_BUDGET)) not in IMAGE_BUDGETS:
        raise source.invalid(key, f"one of {IMAGE_BUDGETS}")
    return budget


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """Experts and position tables one below another; a bound as one finite number."""
    if name.endswith(CLAMPS) and math.prod(tensor.shape) == 1:
        bound = tensor.reshaped(1)
        return Tensor.computed((1,), lambda: np.clip(bound.values(), -NO_BOUND, NO_BOUND), tensor.origin)
    return tensor.reshaped(tensor.rows, tensor.shape[-1]) if len(tensor.shape) == 3 else tensor


def with_split_experts(stored: Mapping[str, Tensor], fused: str, gate: str, up: str) -> dict[str, Tensor]:
    """The arguments end the names of [experts, gate and up rows, columns], and of its two halves."""
    result = {}
    for name, tensor in stored.items():
        if not name.endswith(fused) or len(tensor.shape) != 3 or not all(tensor.shape) or tensor.shape[1] % 2:
            result[name] = tensor
            continue
        size = tensor.shape[1] // 2
        for ending, first in ((gate, 0), (up, size)):
            parts = [tensor.part(start, start + size) for start in range(first, tensor.rows, 2 * size)]
            result[name.removesuffix(fused) + ending] = stacked(parts)
    return result
