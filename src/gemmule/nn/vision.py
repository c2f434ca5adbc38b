"""From an image to the decoder's input, by whichever encoder a model has. Two of them take any aspect ratio."""

import numpy as np
from numpy.typing import NDArray

from gemmule.core.spec import RopeSpec, VisionSpec
from gemmule.nn import siglip
from gemmule.nn.ops import Rows, VisionOps, rope_frequencies

LAYER_NORM_EPSILON = 1e-5  # PyTorch's default, which the direct design keeps


def image_tokens(ops: VisionOps[Rows], spec: VisionSpec) -> Rows:
    """These enter the decoder as they are: only text is scaled."""
    if spec.design == "siglip":
        return siglip.image_tokens(ops, spec)
    x = _rotary(ops, spec) if spec.design == "rotary" else _direct(ops)
    return ops.linear(ops.rms_norm(x, None), "vision.projector")


def _with_positions(ops: VisionOps[Rows], x: Rows) -> Rows:
    return ops.add(x, ops.add(ops.axis_table("vision.positions", 0), ops.axis_table("vision.positions", 1)))


def _direct(ops: VisionOps[Rows]) -> Rows:
    x = ops.linear(ops.layer_norm(ops.patches(), "vision.pixel_norm", LAYER_NORM_EPSILON), "vision.patches")
    x = _with_positions(ops, ops.layer_norm(x, "vision.patch_norm", LAYER_NORM_EPSILON))
    return ops.layer_norm(x, "vision.final_norm", LAYER_NORM_EPSILON)


def _rotary(ops: VisionOps[Rows], spec: VisionSpec) -> Rows:
    def clamp(x: Rows, side: str) -> Rows:
        return ops.clamp(x, ops.number(f"{side}_min"), ops.number(f"{side}_max")) if spec.clamps else x

    def linear(x: Rows, matrix: str) -> Rows:
        return clamp(ops.linear(clamp(x, f"{matrix}.input"), matrix), f"{matrix}.output")

    residual = _with_positions(ops, ops.linear(ops.patches(), "vision.patches"))
    for index in range(spec.layers):
        at = f"vision.layers.{index}."
        x = ops.rms_norm(residual, at + "attention_norm")
        query, key, value = (linear(x, at + name) for name in ("query", "key", "value"))
        x = linear(ops.rotary_attention(query, key, value, (at + "query_norm", at + "key_norm")), at + "attention_out")
        residual = ops.add(residual, ops.rms_norm(x, at + "attention_out_norm"))

        x = ops.rms_norm(residual, at + "mlp_norm")
        x = linear(ops.activate(linear(x, at + "gate"), spec.activation, times=linear(x, at + "up")), at + "down")
        residual = ops.add(residual, ops.rms_norm(x, at + "mlp_out_norm"))
    x = ops.scale(ops.merge_patches(residual, spec.merge, average=True), spec.hidden_size**0.5)
    return ops.standardise(x, "vision.centre", "vision.spread") if spec.standardised else x


def patch_rows(pixels: NDArray[np.float32], spec: VisionSpec) -> NDArray[np.float32]:
    """What `patches` gives for a [y, x, channel] image."""
    side = spec.patch_side
    down, across = pixels.shape[0] // side, pixels.shape[1] // side
    grid = pixels[: down * side, : across * side].reshape(down, side, across, side, 3)
    rows = grid.transpose((0, 2, 4, 1, 3) if spec.design == "siglip" else (0, 2, 1, 3, 4)).reshape(down * across, -1)
    return 2 * (rows - np.float32(0.5)) if spec.design == "rotary" else rows


def patch_places(down: int, across: int) -> NDArray[np.int32]:
    """[axis, patch]: each patch's column, and its row."""
    return np.stack(np.divmod(np.arange(down * across, dtype=np.int32), across)[::-1])


def patch_angles(places: NDArray[np.int32], spec: VisionSpec) -> NDArray[np.float32]:
    """[patch, axis, frequency]. Each half of a head turns by one axis, as a head of its own would."""
    return places.T[:, :, None].astype(np.float32) * rope_frequencies(RopeSpec(spec.rope_base), spec.head_size // 2)
