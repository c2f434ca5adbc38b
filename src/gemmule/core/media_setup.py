"""How a model wants sound and video prepared, and placed in its prompts."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class MelSetup:
    """A log-mel spectrogram. Lengths count samples."""

    frame: int
    hop: int
    fft: int
    lowest: float  # hertz
    highest: float
    floor: float  # keeps the logarithm finite
    preemphasis: float = 0.0
    gain: float = 1.0
    centred: bool = False  # the first frame has the first sample in its middle
    adds_floor: bool = False  # to every value, where others only raise what lies below it
    length_step: int = 1  # silence pads the sound to a multiple of this
    mean: tuple[float, ...] | None = None  # for each bin
    std: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class SoundSetup:
    rate: int = 16_000
    most_seconds: float = 30.0
    mel: MelSetup | None = None  # without it, the features are the samples themselves
    slot_token: int | None = None  # these three are for a tokenizer that lacks the pieces
    begin_token: int | None = None
    end_token: int | None = None


@dataclass(frozen=True, kw_only=True)
class VideoSetup:
    """Frames are prepared as images are, within a budget of their own.

    "even" spacing spreads `most_frames` over the video, or as many as `fps` gives. "rate" steps through it at `fps`,
    and `overflow` then says which to keep if those are over `most_frames`.
    """

    token_budget: int  # for each frame
    spacing: Literal["even", "rate"] = "even"
    most_frames: int | None = 32
    fps: float | None = None
    overflow: Literal["uniform", "truncate"] = "uniform"
    timestamps: bool = True
    slot_token: int | None = None
