"""`gemmule.load`: from a name to a running model."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from gemmule.api import notices
from gemmule.api.footprint import Footprint, check_formats
from gemmule.api.model import Model
from gemmule.backends.cpu.backend import CpuBackend
from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.exponentials import Exponentials
from gemmule.backends.cpu.ops import Machine
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.settings import MAX_SIZE
from gemmule.checkpoints.sources import PathLike, open_checkpoint
from gemmule.engine.engine import Engine
from gemmule.engine.sampling import Sampling, whole_number
from gemmule.errors import ModelFileError, OptionError, UnsupportedError
from gemmule.machine import available_memory, default_threads
from gemmule.tokenizer.base import MissingTokenizer

MAX_THREADS = 1024


def load(
    source: PathLike,
    *,
    quantize: str | None = None,
    precision: str = "fast",
    context: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    lora: PathLike | None = None,
    tokenizer: PathLike | None = None,
    mmproj: PathLike | None = None,
    draft: Any = None,
    config: PathLike | None = None,
    weights_cache: PathLike | None = None,
    tuned: bool | None = None,
    pan_and_scan: bool | None = None,
) -> Model:
    """Load a hub model, a Hugging Face folder, a safetensors file or a GGUF. docs/python.md describes the options."""
    quantize, threads = check_formats(quantize, precision), thread_count(threads)
    context = None if context is None else whole_number("context", context, 1, MAX_SIZE)
    for option, flag in {"tuned": tuned, "pan_and_scan": pan_and_scan}.items():
        if flag not in (None, True, False):
            raise OptionError(f"{option} must be True, False or None, not {flag!r}.")
    if device != "cpu":
        raise UnsupportedError(f"device={device!r} is not supported. Use 'cpu'.")
    for option, value in {"draft": draft, "weights_cache": weights_cache}.items():
        if value is not None:
            raise UnsupportedError(f"The option {option} is not supported. Leave it out.")
    compiler = Compiler.from_environment()

    name = str(source)
    checkpoint = open_checkpoint(source, tokenizer=tokenizer, config=config, mmproj=mmproj, adapter=lora)
    checkpoint = _with_choices(checkpoint, tuned, pan_and_scan).without_duplicate_head()
    spec = checkpoint.spec
    capacity = Footprint.of(name, checkpoint, quantize, precision).capacity(context, available_memory())
    with ThreadPoolExecutor(1, "gemmule-tokenizer") as background:
        pending_text = background.submit(checkpoint.load_text)
        backend = CpuBackend(
            spec, checkpoint.tensors, capacity, Machine(compiler, threads, precision == "float32"), quantize
        )
        text = pending_text.result()

    if isinstance(text.tokenizer, MissingTokenizer):
        notices.warning("%s", text.tokenizer.message)
    try:
        Sampling.resolve({}, text.sampling, spec.vocabulary_size)
    except OptionError as error:
        raise ModelFileError(f"{name} has a bad sampling default: {error} Correct its generation config.") from None
    exp = Exponentials(compiler, threads, spec.vocabulary_size)
    return Model(name, checkpoint, text, Engine(backend, capacity), exp, capacity.context)


def _with_choices(checkpoint: Checkpoint, tuned: bool | None, pan_and_scan: bool | None) -> Checkpoint:
    images = checkpoint.images
    if images and images.style == "gemma3" and pan_and_scan is not None:
        images = replace(images, pan_and_scan=pan_and_scan)
    elif pan_and_scan:
        raise OptionError(f"pan_and_scan is for Gemma 3's images, which {checkpoint.path} does not take. Leave it out.")
    return replace(checkpoint, tuned=checkpoint.tuned if tuned is None else tuned, images=images)


def thread_count(threads: int | None) -> int:
    return default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
