"""`gemmule.load`: from a name to a running model."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.backends.device import Device
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.quantizing import chosen_formats, quantized, with_sfp
from gemmule.checkpoints.settings import MAX_SIZE
from gemmule.checkpoints.sources import PathLike, as_path, open_checkpoint
from gemmule.codecs.recoding import Recoder
from gemmule.core.errors import GemmuleError, ModelFileError, OptionError
from gemmule.core.machine import default_threads
from gemmule.core.notices import notices
from gemmule.core.sampling import Sampling, whole_number
from gemmule.core.spec import LAYER_TABLE
from gemmule.core.step import Backend, Capacity
from gemmule.engine.cache import PagedCache
from gemmule.engine.drafts import DraftModel
from gemmule.engine.engine import Engine
from gemmule.runtime.cached import through_cache
from gemmule.runtime.devices import check_device, open_device
from gemmule.runtime.footprint import Footprint, check_formats, draft_capacity, usable_memory
from gemmule.runtime.images import check_budget, with_budget
from gemmule.runtime.model import Model
from gemmule.tokenizer.base import MissingTokenizer, TextSetup, Tokenizer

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
    draft: PathLike | None = None,
    config: PathLike | None = None,
    weights_cache: PathLike | None = None,
    tuned: bool | None = None,
    pan_and_scan: bool | None = None,
    image_tokens: int | None = None,
    memory: int | str | None = None,
) -> Model:
    """Load a hub model, a folder, or a safetensors, GGUF or .sbs file. docs/python.md describes the options."""
    check_load_options(locals())
    quantize, threads = check_formats(quantize, precision), thread_count(threads)
    place = open_device(device, precision == "float32")
    coder, name = recoder(Compiler.from_environment(), threads), str(source)

    def open_source() -> Checkpoint:
        opened = open_checkpoint(source, tokenizer=tokenizer, config=config, mmproj=mmproj, adapter=lora)
        return opened.without_duplicate_head()

    if weights_cache is None:
        checkpoint = open_source()
    else:
        files = {"source": source, "lora": lora, "tokenizer": tokenizer, "mmproj": mmproj, "config": config}
        recipe = {"quantize": quantize, **{key: value and as_path(value, key) for key, value in files.items()}}
        cache = as_path(weights_cache, "weights_cache")
        checkpoint = through_cache(cache, recipe, lambda: quantized(open_source(), quantize, coder))
    checkpoint = _with_choices(checkpoint, tuned, pan_and_scan)
    if image_tokens is not None:
        checkpoint = replace(checkpoint, images=with_budget(checkpoint.images, image_tokens))
    spec, room = checkpoint.spec, usable_memory(memory, device)
    footprint, start = Footprint.of(name, checkpoint, quantize, place), partial(_start, place, coder, quantize, threads)
    if draft is not None:
        try:
            small = open_checkpoint(draft).without_duplicate_head()
        except GemmuleError as error:
            raise type(error)(f"The draft cannot be opened. {error}") from error
        small_capacity, taken = draft_capacity(
            Footprint.of(str(draft), small, quantize, place), context or spec.context
        )
        room -= taken
    capacity = footprint.capacity(context and int(context), room)
    backend, text = start(checkpoint, capacity)

    if isinstance(text.tokenizer, MissingTokenizer):
        notices.warning("%s", text.tokenizer.message)
    try:
        check_sampling(text.sampling, spec.vocabulary_size)
    except OptionError as error:
        raise ModelFileError(f"{name} has a bad sampling default: {error} Correct its generation config.") from None
    drafting = None
    if draft is not None:
        small_backend, small_text = start(small, small_capacity)
        shared = min(spec.vocabulary_size, small.spec.vocabulary_size)
        if not _same_vocabulary(text.tokenizer, small_text.tokenizer, shared):
            raise OptionError(f"The draft {draft} has another vocabulary than {name}. Use a model of the same family.")
        drafting = DraftModel(small_backend, small_capacity, shared, PagedCache(small_capacity))
    return Model(name, checkpoint, text, Engine(backend, capacity, drafting), capacity.context)


def _start(
    device: Device, coder: Recoder, quantize: str | None, threads: int, checkpoint: Checkpoint, capacity: Capacity
) -> tuple[Backend, TextSetup]:
    with ThreadPoolExecutor(1, "gemmule-tokenizer") as background:
        text, formats = background.submit(checkpoint.load_text), chosen_formats(checkpoint.tensors, quantize)
        formats.pop(LAYER_TABLE, None)  # it stays on disk as it is
        tensors = with_sfp(checkpoint.tensors, formats, coder)
        return device.start(checkpoint.spec, tensors, formats, capacity, threads), text.result()


def _same_vocabulary(one: Tokenizer, other: Tokenizer, size: int) -> bool:
    """By a sample. Sizes of one family differ in a few spare tokens, and a wrong guess only costs time."""
    sample = range(0, min(size, one.size, other.size), size // 256 + 1)
    return sum(one.token_bytes(token) != other.token_bytes(token) for token in sample) <= len(sample) // 10


def check_load_options(options: Mapping[str, Any]) -> None:
    """What can be known to be wrong without opening a file."""
    check_formats(options.get("quantize"), options.get("precision", "fast"))
    thread_count(options.get("threads"))
    usable_memory(options.get("memory"))
    check_budget(options.get("image_tokens"))
    if options.get("context") is not None:
        whole_number("context", options["context"], 1, MAX_SIZE)
    for name in ("tuned", "pan_and_scan"):
        if options.get(name) not in (None, True, False):
            raise OptionError(f"{name} must be True, False or None, not {options[name]!r}.")
    check_device(options.get("device", "cpu"))
    if options.get("draft") is not None:
        as_path(options["draft"], "draft")


def keep_few_pages(model: Model, count: int) -> None:
    """Lower how many finished pages each pool keeps for reuse, before the first request."""
    for pool in model._engine.scheduler.cache.pools:
        pool.idle_limit = min(pool.idle_limit, count)


def check_sampling(options: Mapping[str, Any], vocabulary_size: int) -> None:
    Sampling.resolve(options, {}, vocabulary_size)


def _with_choices(checkpoint: Checkpoint, tuned: bool | None, pan_and_scan: bool | None) -> Checkpoint:
    images = checkpoint.images
    if images and images.style == "gemma3" and pan_and_scan is not None:
        images = replace(images, pan_and_scan=pan_and_scan)
    elif pan_and_scan:
        raise OptionError(f"pan_and_scan is for Gemma 3's images, which {checkpoint.path} does not take. Leave it out.")
    if tuned is not None:
        checkpoint = replace(checkpoint, tuned=tuned, tuned_is_guess=False)
    return replace(checkpoint, images=images)


def thread_count(threads: int | None) -> int:
    return default_threads() if threads is None else whole_number("threads", threads, 1, MAX_THREADS)
