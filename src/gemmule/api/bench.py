"""`gemmule bench`: speed and memory, through the public API."""

import statistics
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmule.api.inspection import inspect
from gemmule.api.loading import load, thread_count
from gemmule.api.model import Model
from gemmule.backends.cpu.bandwidth import read_bandwidth
from gemmule.backends.cpu.targets import choose_target
from gemmule.checkpoints.sources import PathLike
from gemmule.engine.sampling import whole_number
from gemmule.errors import ContextError
from gemmule.machine import available_memory, peak_memory

BANDWIDTH_BYTES = 1 << 30  # far more than any CPU's cache


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    model: str
    target: str
    threads: int
    load_seconds: float
    prefill_tokens: int
    prefill_tokens_per_second: float
    decode_tokens: int
    decode_tokens_per_second: float
    weight_bytes: int  # those that text needs
    peak_memory_bytes: int
    read_bytes_per_second: float


def bench(source: PathLike, *, prefill: int = 512, decode: int = 64, runs: int = 3, **options: Any) -> Benchmark:
    """Median rates after a warm-up, on random prompts that no cache can hold. `options` are those of `load`."""
    sizes = {"prefill": prefill, "decode": decode, "runs": runs}
    prefill, decode, runs = (whole_number(name, size, 1) for name, size in sizes.items())
    start = time.perf_counter()
    with load(source, **options) as model:
        load_seconds = time.perf_counter() - start
        if model.context < 3:
            raise ContextError(f"A context of {model.context} tokens is too short to measure. Use a larger one.")
        prefill, decode = min(prefill, model.context - 1), min(decode, model.context - 2)
        _measure(model, min(prefill, 32), 1)
        rates = [_measure(model, prefill, decode) for _ in range(runs)]
    peak, threads = peak_memory(), thread_count(options.get("threads"))
    shaping = {name: options[name] for name in ("quantize", "config", "mmproj", "lora") if name in options}
    info = inspect(source, **shaping)
    return Benchmark(
        model=str(source),
        target=choose_target().name,
        threads=threads,
        load_seconds=load_seconds,
        prefill_tokens=prefill,
        prefill_tokens_per_second=statistics.median(rate for rate, _ in rates),
        decode_tokens=decode,
        decode_tokens_per_second=statistics.median(rate for _, rate in rates),
        weight_bytes=info.weight_bytes - info.image_encoder_bytes,
        peak_memory_bytes=peak,
        read_bytes_per_second=read_bandwidth(threads, min(BANDWIDTH_BYTES, available_memory() // 2)),
    )


def _measure(model: Model, prefill: int, decode: int) -> tuple[float, float]:
    """Wall-clock rates of whole calls. As in llama-bench, decoding starts from an empty context."""
    rates = []
    for prompt_tokens, new_tokens in ((prefill, 1), (1, decode)):
        prompt = np.random.default_rng().integers(model.vocabulary_size, size=prompt_tokens)
        start = time.perf_counter()
        model.generate(prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True, speculate=False)
        rates.append(max(prompt_tokens, new_tokens) / (time.perf_counter() - start))
    return rates[0], rates[1]
