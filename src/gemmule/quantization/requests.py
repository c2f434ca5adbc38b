"""A request to write GGUF, with its decoder's matrices rounded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import BinaryIO

from gemmule.checkpoints.writing import WriteRequest
from gemmule.codecs.tensor import Tensor
from gemmule.quantization.allocation import allocated_formats
from gemmule.quantization.calibration import calibrated
from gemmule.quantization.feedback import Floats
from gemmule.quantization.importance import column_importances
from gemmule.quantization.mixes import MIXES, standard_formats
from gemmule.quantization.ops import Reading
from gemmule.quantization.rounding import Rounder
from gemmule.quantization.text import random_windows

_PROBE_TOKENS = 256
_RANDOM_SHARE = 0.25  # of a text's tokens, added so that the rounding does not suit that kind of text alone


def with_standard_mix(request: WriteRequest, rounder: Rounder) -> WriteRequest:
    """Nothing is computed until the first matrix is read."""
    checkpoint = request.checkpoint
    reading = Reading(checkpoint, random_windows(request.text, checkpoint.spec, _PROBE_TOKENS), rounder)
    importances = cache(partial(column_importances, reading))

    def importance(name: str) -> Floats | None:
        return importances().get(name)

    rounded = {
        name: rounder.to(checkpoint.tensors[name], kind, partial(importance, name))
        for name, kind in _standard(request).items()
    }
    return _with(request, rounded)


def with_calibration(
    request: WriteRequest,
    windows: Sequence[Sequence[int]],
    rounder: Rounder,
    scratch: BinaryIO,
    progress: Callable[[str, float], object],
) -> WriteRequest:
    """The result reads from `scratch`."""
    reading = Reading(request.checkpoint, windows, rounder, progress)
    formats = _standard(request)
    if request.quantize in MIXES:
        formats = allocated_formats(reading, formats)
    others = random_windows(request.text, request.checkpoint.spec, int(_RANDOM_SHARE * sum(map(len, windows))))
    return _with(request, calibrated(replace(reading, windows=[*windows, *others]), formats, scratch))


def _standard(request: WriteRequest) -> dict[str, str]:
    assert request.quantize
    return standard_formats(request.checkpoint.spec, request.checkpoint.tensors, request.quantize)


def _with(request: WriteRequest, rounded: Mapping[str, Tensor]) -> WriteRequest:
    checkpoint = replace(request.checkpoint, tensors={**request.checkpoint.tensors, **rounded})
    return replace(request, checkpoint=checkpoint, mixed={name: each.format.name for name, each in rounded.items()})
