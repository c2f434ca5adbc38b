"""The memory that a model needs, known before anything is loaded."""

import re
from dataclasses import dataclass

from gemmule.api import notices
from gemmule.backends.cpu.kv_cache import page_bytes
from gemmule.backends.cpu.weights import loaded_bytes
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.quantizing import QUANTIZATIONS, chosen_formats
from gemmule.engine.capacity import CacheShape
from gemmule.errors import OptionError, OutOfMemoryError
from gemmule.machine import available_memory
from gemmule.spec import VISION
from gemmule.step import Capacity

WORKING_BYTES = 300_000_000  # activations, logits and the tokenizer
SHORTEST_CONTEXT = 256


def check_formats(quantize: str | None, precision: str) -> str | None:
    """Returns `quantize` in its usual spelling."""
    if precision not in ("fast", "float32"):
        raise OptionError(f"precision must be 'fast' or 'float32', not {precision!r}.")
    if quantize is not None and str(quantize).lower() not in QUANTIZATIONS:
        raise OptionError(f"quantize={quantize!r} is not supported. Use one of: {', '.join(QUANTIZATIONS)}.")
    return quantize and quantize.lower()


def usable_memory(limit: int | str | None) -> int:
    """The bytes that are available, within a limit such as 6_000_000_000, "6GB" or "512 MiB"."""
    if limit is None:
        return available_memory()
    if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(limit).strip().lower())):
        raise OptionError(f"memory must be a number of bytes or a size such as '6GB', not {limit!r}.")
    unit = (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " ")
    return min(available_memory(), int(float(size[1]) * unit))


@dataclass(frozen=True)
class Footprint:
    name: str
    own_context: int
    weight_bytes: int
    image_encoder_bytes: int  # among those
    working_bytes: int
    cache: CacheShape

    @staticmethod
    def of(name: str, checkpoint: Checkpoint, quantize: str | None, precision: str) -> "Footprint":
        spec = checkpoint.spec
        sizes, working = loaded_bytes(checkpoint.tensors, chosen_formats(checkpoint.tensors, quantize)), WORKING_BYTES
        encoder = sum(size for weight, size in sizes.items() if weight.startswith(VISION))
        if spec.vision:  # the float32 rows of one MLP, for a whole image
            rows = [(spec.vision.patches, spec.vision.mlp_size, spec.vision.hidden_size)]
            rows.append((spec.vision.tokens, 2 * spec.layers[0].mlp_size, spec.hidden_size))
            working += max(4 * count * (wide + 6 * hidden) for count, wide, hidden in rows)
        cache = CacheShape(page_bytes(spec, precision == "float32"), spec.longest_block)
        return Footprint(name, spec.context, sum(sizes.values()), encoder, working, cache)

    def cache_bytes(self, context: int) -> int:
        return self.cache.sequence_bytes(context)

    def total_bytes(self, context: int) -> int:
        return self.weight_bytes + self.cache_bytes(context) + self.working_bytes

    def capacity(self, context: int | None, available: int) -> Capacity:
        """Without a context, the model's own or the longest that fits."""
        budget = available - self.weight_bytes - self.working_bytes
        shortest = min(SHORTEST_CONTEXT, context or self.own_context)
        if budget < self.cache_bytes(shortest):
            raise OutOfMemoryError(
                f"{self.name} needs {_gb(self.total_bytes(shortest))} of memory, {_gb(self.weight_bytes)} of it for "
                f"weights, but {_gb(available)} is available. Use --quantize q4_0 or a smaller model, or free memory."
            )
        if context is None:
            context = max(shortest, self.cache.longest_context(self.own_context, budget * 4 // 5))
            if context < self.own_context:
                notices.warning(
                    "Using a context of %d tokens, not the model's %d, to fit in %s of memory.",
                    *(context, self.own_context, _gb(available)),
                )
        elif self.cache_bytes(context) > budget:
            raise OutOfMemoryError(
                f"{self.name} needs {_gb(self.total_bytes(context))} of memory for a context of {context} tokens, but "
                f"{_gb(available)} is available. Use --context {self.cache.longest_context(context, budget)} "
                "or less."
            )
        elif context > self.own_context:
            notices.warning(
                "%s was trained for %d tokens; answers may degrade beyond them.", self.name, self.own_context
            )
        return self.cache.capacity(context, budget)


def draft_capacity(draft: Footprint, context: int) -> tuple[Capacity, int]:
    """With the bytes that it takes in all. Few requests at once are guessed for, so its cache is small."""
    context = min(context, draft.own_context)
    budget = 2 * draft.cache_bytes(context)
    return draft.cache.capacity(context, 2 * budget), draft.weight_bytes - draft.image_encoder_bytes + budget


def _gb(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB"
