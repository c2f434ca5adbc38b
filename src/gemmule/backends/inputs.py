"""A step's segments as arrays, for a backend that runs its ops from Python."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.tables import StoredTable
from gemmule.core.step import EMBEDDED, PAGE_TOKENS, Blocks, Segment, flattened, pages_for
from gemmule.spec import ModelSpec

Array = TypeVar("Array")
Put = Callable[[NDArray[Any]], Array]


class AttentionMetadata:
    """What some rows see of one pool. Position p of a row lies in page `tables[table_start + p // PAGE_TOKENS]`."""

    def __init__(
        self,
        segments: Sequence[Segment],
        pool: int,
        window: int | None,
        blocks: Blocks,
        wanted_only: bool,
        tables: list[int],
    ) -> None:
        """It adds its pages to `tables`."""
        starts, stops, table_starts, slots = columns = list[int](), list[int](), list[int](), list[int]()
        self.counts: list[int] = []  # the rows of each sequence
        for segment in segments:
            stop = segment.start + len(segment.tokens)
            positions = segment.outputs if wanted_only else range(segment.start, stop)
            if not positions:
                continue
            visible = segment.visible(window, blocks)
            pages = segment.page_tables[pool]
            first_page = min(visible)[0] // PAGE_TOKENS
            if wanted_only:
                visible = [visible[position - segment.start] for position in positions]
            starts += [start for start, _ in visible]
            stops += [end for _, end in visible]
            table_starts += [len(tables) - first_page] * len(positions)
            slots += [pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS for position in positions]
            tables += pages[first_page : pages_for(stop)]
            self.counts.append(len(positions))
        # The start and stop of what each row sees, its table's start, and its own slot in the KV cache.
        self.columns = np.array(columns, np.int64)

    def tiles(self, height: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """[tile, (first row, rows)], each of one sequence: those of its only row, and the others."""
        lone, tall = [], []
        row = 0
        for count in self.counts:
            if count == 1:
                lone.append((row, 1))
            else:
                tall += [(row + offset, min(height, count - offset)) for offset in range(0, count, height)]
            row += count
        return np.array(lone, np.int64).reshape(-1, 2), np.array(tall, np.int64).reshape(-1, 2)


class StepInputs(Generic[Array]):
    """Page tables are put last, so that steps of as many rows leave every tensor at the same place."""

    def __init__(
        self, spec: ModelSpec, segments: Sequence[Segment], table: StoredTable | None, put: Put[Array]
    ) -> None:
        ids, positions, outputs = flattened(segments)
        self.ids = put(np.maximum(ids, 0))
        self.positions = put(np.array(positions))
        self.outputs = None if len(outputs) == len(ids) else put(np.array(outputs, np.int64))  # None: all rows
        self.table_rows = put(table.rows(ids)) if table else None
        given = [segment.embeddings for segment in segments if segment.embeddings is not None]
        self.embeddings = (
            (put(np.flatnonzero(np.equal(ids, EMBEDDED))), put(np.concatenate(given))) if EMBEDDED in ids else None
        )

        blocks = {layer.attention.window: layer.attention.blocks for layer in spec.layers}
        # Layers that share another's keys and values work on the wanted rows alone.
        has_readers = self.outputs is not None and spec.layers[-1].attention.reads_layer is not None
        tables: list[int] = []
        self.metadata = {
            (window, wanted_only): AttentionMetadata(segments, pool, window, blocks[window], wanted_only, tables)
            for pool, window in enumerate(spec.windows)
            for wanted_only in (False, True)[: 1 + has_readers]
        }
        self.columns = {key: put(metadata.columns) for key, metadata in self.metadata.items()}
        self.host_tables = np.array(tables, np.int64)
        self.tables = put(self.host_tables)
