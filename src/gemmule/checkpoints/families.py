"""What sets the model families apart, whichever file they come in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import Activation, AttentionSpec, ImageSetup, LayerSpec, ModelSpec, RopeSpec, VisionSpec

MAX_LAYERS, MAX_HEADS, MAX_HEAD_SIZE = 1024, 128, 1024
MAX_IMAGE_SIZE = 4096
SUPPORTED = "gemmule runs Gemma 1 to 4, CodeGemma, PaliGemma 1 and 2, SmolVLM and the Llama architecture."


@dataclass(frozen=True)
class Family:
    name: str  # also its GGUF architecture
    is_gemma: bool = True  # scaled embeddings, tanh GELU, always a BOS
    output_norms: bool = False
    qk_norm: bool = False
    global_every: int = 1  # the layers in between slide
    sampling: Mapping[str, float] = field(default_factory=dict)  # when the checkpoint gives none; empty is greedy

    @property
    def norm_shift(self) -> float:
        """What folders take off the weights of RMS norms."""
        return float(self.is_gemma and self.name != "gemma4")

    @property
    def activation(self) -> Activation:
        return "gelu_tanh" if self.is_gemma else "silu"


GEMMA = Family("gemma")
GEMMA2 = Family("gemma2", output_norms=True, global_every=2)
GEMMA3 = Family(
    "gemma3", output_norms=True, qk_norm=True, global_every=6, sampling={"temperature": 1.0, "top_k": 64, "top_p": 0.95}
)
GEMMA4 = replace(GEMMA3, name="gemma4")
LLAMA = Family("llama", is_gemma=False)
FAMILIES = {family.name: family for family in (GEMMA, GEMMA2, GEMMA3, GEMMA4, LLAMA)}


_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
IMAGE_DEFAULTS = {
    "paligemma": ImageSetup("paligemma", None, _BICUBIC),
    "gemma3": ImageSetup("gemma3", None, _BILINEAR),
    "idefics3": ImageSetup("idefics3", None, _LANCZOS, tiles=True),
    "gemma4": ImageSetup("gemma4", None, _BICUBIC, mean=(0.0,) * 3, std=(1.0,) * 3),
}
PROJECTORS: dict[str, Literal["linear", "pool", "stack"]] = {
    "paligemma": "linear",
    "gemma3": "pool",
    "idefics3": "stack",
}


def checked_vision(source: Settings, spec: VisionSpec) -> VisionSpec:
    head_size, remainder = divmod(spec.hidden_size, spec.heads)
    if remainder or head_size % 2 or head_size > MAX_HEAD_SIZE or not spec.merge or not spec.layers:
        raise source.unsupported(f"an image encoder of this shape ({spec})", "Check the file's sizes.")
    if not spec.patches or spec.patches_across % spec.merge:
        raise source.unsupported(
            f"merging {spec.patches} patches in squares of {spec.merge}", "Check the file's sizes."
        )
    return spec


def with_images(spec: ModelSpec, vision: VisionSpec | None, style: str) -> ModelSpec:
    """A decoder as it behaves inside a vision model."""
    if style != "paligemma":
        return replace(spec, vision=vision, two_way="images" if vision and style == "gemma3" else None)
    layers = (replace(layer, attention=replace(layer.attention, blocks="override")) for layer in spec.layers)
    return replace(spec, vision=vision, two_way="prefix", first_position=1, layers=tuple(layers))


def sliding_layers(count: int, global_every: int) -> list[bool]:
    return [(index + 1) % global_every != 0 for index in range(count)]


def build_spec(
    source: Settings,
    family: Family,
    *,
    vocabulary_size: int,
    hidden_size: int,
    mlp_size: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    query_scalar: float,
    windows: Sequence[int | None],  # per layer
    global_rope: RopeSpec,
    sliding_rope: RopeSpec,
    activation: Activation,
    context: int,
    norm_epsilon: float,
    attention_cap: float | None,
    logit_cap: float | None,
    attention_bias: bool,
    mlp_bias: bool,
    tied_head: bool,
) -> ModelSpec:
    if heads % kv_heads or head_size % 2:
        raise ModelFileError(
            f"{source.path} gives {heads} query heads, {kv_heads} key/value heads and a head size of {head_size}. "
            "The first must be a multiple of the second, and the size even. Correct the file, or download it again."
        )

    def layer(window: int | None) -> LayerSpec:
        rope = sliding_rope if window else global_rope
        attention = AttentionSpec(
            heads, kv_heads, head_size, query_scalar**-0.5, rope, window, attention_cap, family.qk_norm, attention_bias
        )
        return LayerSpec(attention, mlp_size, activation, family.output_norms, mlp_bias)

    scale = math.sqrt(hidden_size) if family.is_gemma else 1.0
    layers = tuple(map(layer, windows))
    return ModelSpec(vocabulary_size, hidden_size, layers, context, norm_epsilon, scale, logit_cap, tied_head)
