"""The memory that a model needs, known before anything is loaded."""

from dataclasses import dataclass

from gemmule.api import notices
from gemmule.backends.cpu.kv_cache import page_bytes
from gemmule.backends.cpu.weights import CONVERSIONS, loaded_bytes
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.engine.capacity import PageBytes, longest_context, plan_capacity, sequence_bytes
from gemmule.errors import OptionError, OutOfMemoryError
from gemmule.step import Capacity

WORKING_BYTES = 300_000_000  # activations, logits and the tokenizer
SHORTEST_CONTEXT = 256


def check_formats(quantize: str | None, precision: str) -> str | None:
    """Returns `quantize` in its usual spelling."""
    if precision not in ("fast", "float32"):
        raise OptionError(f"precision must be 'fast' or 'float32', not {precision!r}.")
    if quantize is not None and str(quantize).lower() not in CONVERSIONS:
        raise OptionError(f"quantize={quantize!r} is not supported. Use one of: {', '.join(CONVERSIONS)}.")
    return quantize and quantize.lower()


@dataclass(frozen=True)
class Footprint:
    name: str
    own_context: int
    weight_bytes: int
    page_bytes: PageBytes

    @staticmethod
    def of(name: str, checkpoint: Checkpoint, quantize: str | None, precision: str) -> "Footprint":
        weights = sum(loaded_bytes(tensor, quantize) for tensor in checkpoint.tensors.values())
        return Footprint(name, checkpoint.spec.context, weights, page_bytes(checkpoint.spec, precision == "float32"))

    def cache_bytes(self, context: int) -> int:
        return sequence_bytes(context, self.page_bytes)

    def total_bytes(self, context: int) -> int:
        return self.weight_bytes + self.cache_bytes(context) + WORKING_BYTES

    def capacity(self, context: int | None, available: int) -> Capacity:
        """Without a context, the model's own or the longest that fits."""
        budget = available - self.weight_bytes - WORKING_BYTES
        shortest = min(SHORTEST_CONTEXT, context or self.own_context)
        if budget < self.cache_bytes(shortest):
            raise OutOfMemoryError(
                f"{self.name} needs {_gb(self.total_bytes(shortest))} of memory, {_gb(self.weight_bytes)} of it for "
                f"weights, but {_gb(available)} is available. Use --quantize q4_0 or a smaller model, or free memory."
            )
        if context is None:
            context = max(shortest, longest_context(self.own_context, budget * 4 // 5, self.page_bytes))
            if context < self.own_context:
                notices.warning(
                    "Using a context of %d tokens, not the model's %d, to fit in %s of memory.",
                    *(context, self.own_context, _gb(available)),
                )
        elif self.cache_bytes(context) > budget:
            raise OutOfMemoryError(
                f"{self.name} needs {_gb(self.total_bytes(context))} of memory for a context of {context} tokens, but "
                f"{_gb(available)} is available. Use --context {longest_context(context, budget, self.page_bytes)} "
                "or less."
            )
        elif context > self.own_context:
            notices.warning(
                "%s was trained for %d tokens; answers may degrade beyond them.", self.name, self.own_context
            )
        return plan_capacity(context, budget, self.page_bytes)


def _gb(byte_count: int) -> str:
    return f"{byte_count / 1e9:.2f} GB"
