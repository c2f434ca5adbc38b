"""Cutting a long sound where it is quiet, so that few words are cut in two."""

import numpy as np

from gemmule.media.sound import Sound

STEP_SECONDS = 0.01
PAUSE_STEPS = 20  # longer than the closure of a stop consonant
SHORTEST_END_SECONDS = 1.0


def split_at_pauses(sound: Sound, most_seconds: float) -> list[Sound]:
    """Pieces that hold every sample once. Each but the last ends in the quietest stretch of its second half."""
    most = int(most_seconds * sound.rate)
    total = len(sound.samples)
    shortest_end = min(most // 4, int(SHORTEST_END_SECONDS * sound.rate))
    pieces = []
    start = 0
    while start < total:
        stop = total
        if total - start > most:
            stop = _quietest(sound, start + most // 2, min(start + most, total - shortest_end))
        pieces.append(Sound(sound.samples[start:stop], sound.rate, sound.start + start / sound.rate))
        start = stop
    return pieces


def _quietest(sound: Sound, start: int, stop: int) -> int:
    """Of equally quiet places, the last."""
    step = max(1, round(STEP_SECONDS * sound.rate))
    steps = (stop - start) // step
    if steps < PAUSE_STEPS:
        return stop
    energy = sound.samples[start : start + steps * step].reshape(steps, step).var(axis=1, dtype=np.float64)
    loudness = np.convolve(energy, np.ones(PAUSE_STEPS), "valid")
    last = len(loudness) - 1 - int(loudness[::-1].argmin())
    return start + (last + PAUSE_STEPS // 2) * step
