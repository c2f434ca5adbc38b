"""A request to write GGUF, with its decoder's matrices rounded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from gemmule.checkpoints.writing import WriteRequest
from gemmule.codecs.tensor import Tensor
from gemmule.quantization.allocation import allocated_formats
from gemmule.quantization.calibration import calibrated
from gemmule.quantization.mixes import MIXES, standard_formats
from gemmule.quantization.rounding import Rounder


def with_standard_mix(request: WriteRequest, rounder: Rounder) -> WriteRequest:
    tensors = request.checkpoint.tensors
    return _with(request, {name: rounder.to(tensors[name], kind) for name, kind in _standard(request).items()})


def with_calibration(
    request: WriteRequest,
    windows: Sequence[Sequence[int]],
    rounder: Rounder,
    scratch: BinaryIO,
    progress: Callable[[str, float], object],
) -> WriteRequest:
    """The result reads from `scratch`."""
    checkpoint = request.checkpoint
    formats = _standard(request)
    if request.quantize in MIXES:
        formats = allocated_formats(checkpoint, formats, windows, rounder, partial(progress, "Choosing types"))
    return _with(request, calibrated(checkpoint, formats, windows, rounder, scratch, partial(progress, "Calibrating")))


def _standard(request: WriteRequest) -> dict[str, str]:
    assert request.quantize
    return standard_formats(request.checkpoint.spec, request.checkpoint.tensors, request.quantize)


def _with(request: WriteRequest, rounded: Mapping[str, Tensor]) -> WriteRequest:
    checkpoint = replace(request.checkpoint, tensors={**request.checkpoint.tensors, **rounded})
    return replace(request, checkpoint=checkpoint, mixed={name: each.format.name for name, each in rounded.items()})
