"""What the conformers of several families share: their checks, and how files lay out their small weights."""

import math
from collections.abc import Callable

import numpy as np

from gemmule.codecs.tensor import Tensor
from gemmule.core.settings import Settings
from gemmule.core.spec import MAX_SOUND_WINDOW, ModelSpec, Shape, SoundSpec
from gemmule.families.weights import Layout

_SMALLEST_CLIPPING = 1e6  # activations stay far below this, so the clipping is left out
_USE_PUBLISHED = "Use a published model of this architecture."


class Kernels(Layout):
    """A convolution's weights, which gemmule keeps as one vector, so that nothing quantizes them."""

    keeps_columns = False

    def __init__(self, shape: Callable[[SoundSpec], Shape]) -> None:
        self._shape = shape

    def load(self, tensor: Tensor, spec: ModelSpec) -> Tensor:
        return Tensor.computed((math.prod(tensor.shape),), tensor.values, tensor.origin)

    def store(self, tensor: Tensor, spec: ModelSpec) -> Tensor:
        assert spec.sound
        return tensor.reshaped(*self._shape(spec.sound))


class AfterSoftplus(Layout):
    def load(self, tensor: Tensor, spec: ModelSpec) -> Tensor:
        def inverse() -> np.ndarray:
            values = np.maximum(tensor.values().astype(np.float64), 1e-30)
            return np.asarray(values + np.log(-np.expm1(-values)))

        return Tensor.computed(tensor.shape, inverse, tensor.origin)

    def store(self, tensor: Tensor, spec: ModelSpec) -> Tensor:
        return Tensor.computed(tensor.shape, lambda: np.logaddexp(0, tensor.values()), tensor.origin)


SUBSAMPLING = (
    Kernels(lambda sound: (sound.channels[0], 1, 3, 3)),
    Kernels(lambda sound: (*sound.channels[::-1], 3, 3)),
)
TAPS = Kernels(lambda sound: (sound.hidden_size, 1, sound.taps))
SQUEEZED_TAPS = Kernels(lambda sound: (sound.hidden_size, sound.taps))


def read_channels(keys: Settings, key: str) -> tuple[int, ...]:
    listed = keys.get(key, list) or [128, 32]
    if len(listed) != 2:
        raise keys.invalid(key, "two sizes")
    return tuple(keys.with_changes({key: size}).size(key) for size in listed)


def checked(keys: Settings, sound: SoundSpec, least_past: int) -> SoundSpec:
    fits_window = sound.past >= least_past and sound.past + sound.future < MAX_SOUND_WINDOW
    if sound.hidden_size % sound.heads or sound.hidden_size % 2 or not fits_window:
        raise keys.unsupported(f"a sound encoder of this shape ({sound})", "Check the file's sizes.")
    if keys.number("gradient_clipping", 1e10) < _SMALLEST_CLIPPING:
        raise keys.unsupported("a sound encoder that clips its activations", _USE_PUBLISHED)
    return sound
