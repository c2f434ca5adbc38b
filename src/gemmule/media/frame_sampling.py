"""Which frames of a video a model sees, chosen as transformers' video processors choose them."""

import numpy as np

from gemmule.core.media_setup import VideoSetup
from gemmule.core.notices import notices


def sampled_frames(total: int, fps: float | None, setup: VideoSetup) -> list[int]:
    """Ascending, and repeated if the video has fewer frames a second than the model wants. `fps` is the video's own."""
    at_rate = max(1, int(total / fps * setup.fps)) if fps and setup.fps else total
    if setup.spacing == "even":
        count = min(total, setup.most_frames or at_rate)  # transformers refuses a video that has too few
        return [index * total // count for index in range(count)]
    step = fps / setup.fps if fps and setup.fps else 1
    picks = list(range(min(at_rate, setup.most_frames or at_rate)))
    if len(picks) < at_rate and setup.overflow == "uniform":
        picks = np.linspace(0, at_rate - 1, len(picks), dtype=int).tolist()
    elif len(picks) < at_rate:
        notices.warning("The model's settings keep only the first %d of a video's %d frames.", len(picks), at_rate)
    return [min(total - 1, int(pick * step)) for pick in picks]
