"""The image encoder's ops. Its attention is the decoder's, on pages that last for one layer."""

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.inputs import PoolInputs
from gemmule.backends.cpu.kernels import patches
from gemmule.backends.cpu.kernels.attention import rows_per_task
from gemmule.backends.cpu.kernels.kv_page import Heads
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.ops import UNUSED, Machine, Pages, RecordingOps, Rows
from gemmule.backends.cpu.plan import Temporary
from gemmule.backends.cpu.weights import Weights
from gemmule.models.ops import VisionOps
from gemmule.spec import VisionSpec
from gemmule.step import Segment, pages_for


class RecordingVisionOps(RecordingOps, VisionOps[Rows]):
    def __init__(self, spec: VisionSpec, weights: Weights, machine: Machine) -> None:
        super().__init__(weights, machine, spec.norm_epsilon)
        self._spec, count = spec, spec.patches
        self._count, self._order = np.array([count], np.int64), np.arange(count, dtype=np.int32)
        self._patches = np.zeros((count, padded(spec.patch_values)), np.float32)
        self._pool = PoolInputs(None, False, rows_per_task(1), self._order, pages_for(count))
        self._pool.fill([Segment(0, range(count), [range(pages_for(count))], (), blocks=[(0, count)])], pool=0)

    def set_image(self, pixels: NDArray[np.float32]) -> None:
        """`pixels` is [y, x, channel]."""
        across, size = self._spec.patches_across, self._spec.patch_size
        grid = pixels[: across * size, : across * size].reshape(across, size, across, size, 3)
        self._patches[:, : self._spec.patch_values] = grid.transpose(0, 2, 4, 1, 3).reshape(across * across, -1)

    def patches(self) -> Rows:
        return Rows(self._patches, self._spec.patch_values, self._count, self._spec.patches)

    def table(self, name: str) -> Rows:
        return self._look_up(
            name, self._order, Rows(UNUSED, self._spec.hidden_size, self._count, len(self._order)), 1.0
        )

    def layer_norm(self, x: Rows, weight: str) -> Rows:
        out, vectors = x.like(), self._weights.vectors
        arguments = (x.memory, vectors[weight], vectors[f"{weight}.bias"], out.memory, x.count, x.stride, x.width)
        self._call(patches.layer_norm, *arguments, self._epsilon)
        return out

    def open_attention(self, query: Rows, key: Rows, value: Rows) -> Rows:
        count = self._spec.heads
        heads = Heads(count, count, self._spec.hidden_size // count, half_cache=not self._machine.exact)
        memory = Temporary(pages_for(self._spec.patches) * heads.page_bytes)
        return self._attend(query, key, value, Pages(heads, self._pool, memory, heads.page_bytes), heads.size**-0.5)

    def merge_patches(self, x: Rows, side: int, average: bool) -> Rows:
        across = self._spec.patches_across // side
        out = Rows.new(x.width if average else x.width * side * side, np.array([across**2], np.int64), across**2)
        self._call(patches.merge_patches, x.memory, out.memory, across, side, x.width, average=average)
        return out
