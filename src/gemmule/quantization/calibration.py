"""Quantizing a decoder in one forward pass over a text.

Each matrix is rounded for the inputs that it gets, and those come from the matrices that were rounded before it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.grids import GRIDS
from gemmule.codecs.tensor import Bytes, Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import LAYER_TABLE
from gemmule.quantization.feedback import Feedback, Floats
from gemmule.quantization.ops import TextOps
from gemmule.quantization.rounding import Rounder

Progress = Callable[[float], object]  # the share that is done

# A tied head's rows are also the embeddings, whose error no input of the head shows.
_TIED_DAMPING = 0.3


def calibrated(
    checkpoint: Checkpoint,
    formats: Mapping[str, str],
    windows: Sequence[Sequence[int]],
    rounder: Rounder,
    scratch: BinaryIO,
    progress: Progress,
) -> dict[str, Tensor]:
    """The matrices in their formats. Their bytes wait in `scratch`, so that memory holds one layer at a time."""
    looked_up = {"embedding", LAYER_TABLE} - {checkpoint.spec.head}
    multiplied = {name: kind for name, kind in formats.items() if name not in looked_up}
    ops = _CalibratingOps(checkpoint, multiplied, windows, rounder, scratch, progress)
    checkpoint.network.forward(ops)
    return {
        name: rounder.to(checkpoint.tensors[name], formats[name]) for name in looked_up & set(formats)
    } | ops.results


class _CalibratingOps(TextOps):
    def __init__(
        self,
        checkpoint: Checkpoint,
        formats: Mapping[str, str],
        windows: Sequence[Sequence[int]],
        rounder: Rounder,
        scratch: BinaryIO,
        progress: Progress,
    ) -> None:
        super().__init__(checkpoint.spec, checkpoint.tensors, windows, rounder)
        self._path = checkpoint.path
        self._scratch = scratch
        self._progress = progress
        tensors = {
            name: replace(self._tensors[name], format=FORMATS[kind], scale=1.0) for name, kind in formats.items()
        }
        starts = list(itertools.accumulate((tensor.byte_count for tensor in tensors.values()), initial=0))
        self._starts = dict(zip(tensors, starts, strict=False))
        self._bytes_due = starts[-1]
        self._bytes_done = 0
        self.results = {name: replace(tensor, read=self._reader(name)) for name, tensor in tensors.items()}

    def multiply(self, x: Floats, matrices: Sequence[str], expert: int | None = None) -> list[Floats]:
        products: dict[str, Floats] = {}
        for shape, alike in itertools.groupby(sorted(matrices, key=self._block_shape), self._block_shape):
            names = list(alike)
            if not shape:
                products |= zip(names, super().multiply(x, names, expert), strict=True)
                continue
            feedback = self._feedback(x, names[0])
            for name in names:
                own = self._rows_of(name, expert)
                products[name] = np.empty((len(x), len(own)), np.float32)
                for place, slab in self._slabs(name, own):
                    rounded = self._round(name, own[place].start, slab, feedback)
                    np.matmul(x, rounded.T, out=products[name][:, place])
        return [products[name] for name in matrices]

    def logits(self, x: Floats, head: str, cap: float | None) -> Floats:
        """Nothing needs them."""
        if head in self.results:
            feedback = self._feedback(x, head, _TIED_DAMPING if self._spec.tied_head else 0.0)
            for place, slab in self._slabs(head, self._rows_of(head, None)):
                self._round(head, place.start, slab, feedback)
        return x

    def _block_shape(self, matrix: str) -> tuple[int, ...]:
        """Matrices that have it in common, and their input, share a `Feedback`."""
        if matrix not in self.results:
            return ()
        grid = GRIDS[self.results[matrix].format.name]
        return grid.block, grid.group

    def _feedback(self, x: Floats, matrix: str, damping: float = 0.0) -> Feedback:
        if not np.isfinite(x.sum()):
            raise ModelFileError(
                f"The inputs of {matrix} in {self._path} are NaN or infinite. Its weights are damaged."
            )
        return Feedback.of(x, GRIDS[self.results[matrix].format.name], damping)

    def _round(self, matrix: str, first_row: int, slab: Floats, feedback: Feedback) -> Floats:
        result = self.results[matrix]
        stored, values = self._rounder.round(slab, GRIDS[result.format.name], feedback)
        self._scratch.seek(self._starts[matrix] + first_row * result.row_bytes)
        self._bytes_done += self._scratch.write(stored.data)
        self._progress(self._bytes_done / self._bytes_due)
        return values

    def _reader(self, matrix: str) -> Callable[[int, int], Bytes]:
        scratch, start = self._scratch, self._starts[matrix]

        def read(offset: int, count: int) -> Bytes:
            scratch.seek(start + offset)
            return np.frombuffer(scratch.read(count), np.uint8)

        return read
