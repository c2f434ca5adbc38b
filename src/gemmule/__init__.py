"""Run Gemma on your own machine. The names listed here are the public interface; every submodule is private."""

from gemmule.api.bench import Benchmark, OpProfile, bench
from gemmule.api.comparison import Verification
from gemmule.api.conversation import Conversation
from gemmule.api.conversion import Conversion, convert
from gemmule.api.detection import Detection, Detections
from gemmule.api.drawing import draw
from gemmule.api.images import ImageFeatures, open_image
from gemmule.api.inspection import ModelInfo, inspect
from gemmule.api.loading import load
from gemmule.api.model import Model
from gemmule.api.results import Completion, Piece, Status
from gemmule.api.stream import Stream
from gemmule.api.verification import verify
from gemmule.engine.sampler import TokenLogprob
from gemmule.errors import (
    ContextError,
    GemmuleError,
    HubError,
    ImageError,
    ModelFileError,
    OptionError,
    OutOfMemoryError,
    OutputError,
    PromptError,
    StateError,
    UnsupportedError,
)
from gemmule.server.asgi import asgi_app

__version__ = "0.1.0"

__all__ = [
    "Benchmark",
    "Completion",
    "ContextError",
    "Conversation",
    "Conversion",
    "Detection",
    "Detections",
    "GemmuleError",
    "HubError",
    "ImageError",
    "ImageFeatures",
    "Model",
    "ModelFileError",
    "ModelInfo",
    "OpProfile",
    "OptionError",
    "OutOfMemoryError",
    "OutputError",
    "Piece",
    "PromptError",
    "StateError",
    "Status",
    "Stream",
    "TokenLogprob",
    "UnsupportedError",
    "Verification",
    "asgi_app",
    "bench",
    "convert",
    "draw",
    "inspect",
    "load",
    "open_image",
    "verify",
]
