"""A row's vector, from a model that embeds."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import gemmule
from gemmule.batch.rows import Row
from gemmule.runtime.embedding import as_numbers
from gemmule.runtime.model import embedder_of


@dataclass(frozen=True)
class EmbeddingOptions:
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate: bool = False


class RowEmbedder:
    """Many threads call it, and the model batches their rows."""

    def __init__(self, model: gemmule.Model, options: EmbeddingOptions, decoder: Executor) -> None:
        self._embedder = embedder_of(model)
        self._options = options
        self._decoder = decoder

    def result(self, row: Row) -> dict[str, Any]:
        embedder = self._embedder
        options = self._options
        item = {"text": row.prompt or None, "image": row.images, "audio": row.sounds, "video": row.videos}
        try:
            if row.fault:
                raise gemmule.PromptError(row.fault)
            prompt_name = options.prompt_name if row.prompt else None
            prepared = self._decoder.submit(embedder.prepare, item, prompt_name, options.truncate).result()
        except (gemmule.PromptError, gemmule.UnsupportedError, gemmule.OutOfMemoryError) as error:
            return {"id": row.id, "embedding": None, "prompt_tokens": 0, "truncated": False, "error": str(error)}
        (vector,) = embedder.finished(embedder.submit([prepared]).result(), options.dimensions)
        sizes = {"prompt_tokens": prepared.token_count, "truncated": prepared.was_cut}
        return {"id": row.id, "embedding": as_numbers(vector), **sizes, "error": None}
