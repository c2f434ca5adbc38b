"""The arrays through which a step's segments reach the kernels."""

from collections.abc import Sequence

import numpy as np

from gemmule.backends.cpu.kernels.attention import SPAN, Task, rows_per_task
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.memory import allocate
from gemmule.spec import ModelSpec
from gemmule.step import EMBEDDED, PAGE_TOKENS, Capacity, Segment, first_visible, pages_for

SPARE_PARTIALS = 1024  # for rows whose spans are shared among threads


class PoolInputs:
    """Page tables and attention tasks for the layers of one pool."""

    def __init__(self, window: int | None, task_rows: int, capacity: Capacity) -> None:
        self._window, self._task_rows = window, task_rows
        self.partial_capacity = capacity.step_tokens + SPARE_PARTIALS
        self.page_tables = np.zeros(capacity.step_outputs * pages_for(capacity.context), np.int32)
        self.table_starts = np.zeros(capacity.step_tokens, np.int32)
        self.partial_starts = np.zeros(capacity.step_tokens + 1, np.int32)
        self.tasks = np.zeros((self.partial_capacity, Task.SIZE), np.int32)
        self.task_count = np.zeros(1, np.int64)

    def fill(self, segments: Sequence[Segment], pool: int) -> None:
        tasks: list[tuple[int, int, int, int, int]] = []
        table_starts: list[int] = []
        partial_starts: list[int] = []
        table_end = partials = 0
        for segment in segments:
            row, count = len(table_starts), len(segment.tokens)
            first_page = first_visible(segment.start, self._window) // PAGE_TOKENS
            pages = segment.page_tables[pool][first_page : pages_for(segment.start + count)]
            self.page_tables[table_end : table_end + len(pages)] = pages
            table_starts += [table_end - first_page] * count
            table_end += len(pages)

            for offset in range(0, count, self._task_rows):
                rows, position = min(self._task_rows, count - offset), segment.start + offset
                spans = range(first_visible(position, self._window) // SPAN, (position + rows - 1) // SPAN + 1)
                # A lone row is too little to occupy the threads, so each of its spans becomes a task.
                if count == 1 and partials - row + len(spans) <= SPARE_PARTIALS:
                    tasks += [(row, 1, span, span + 1, partials + index) for index, span in enumerate(spans)]
                    partial_starts.append(partials)
                    partials += len(spans)
                else:
                    tasks.append((row + offset, rows, spans.start, spans.stop, partials))
                    partial_starts += range(partials, partials + rows)
                    partials += rows
        self.table_starts[: len(table_starts)] = table_starts
        self.partial_starts[: len(partial_starts) + 1] = [*partial_starts, partials]
        self.tasks[: len(tasks)] = tasks
        self.task_count[0] = len(tasks)


class StepInputs:
    def __init__(self, spec: ModelSpec, capacity: Capacity) -> None:
        self.ids = np.zeros(capacity.step_tokens, np.int32)
        self.positions = np.zeros(capacity.step_tokens, np.int32)
        self.output_rows = np.zeros(capacity.step_outputs, np.int32)
        self.token_count, self.output_count = np.zeros(1, np.int64), np.zeros(1, np.int64)
        stride = padded(spec.hidden_size)
        self.embeddings = allocate(capacity.step_tokens * stride * 4).view(np.float32).reshape(-1, stride)
        task_rows = min(rows_per_task(layer.attention.heads // layer.attention.kv_heads) for layer in spec.layers)
        self.pools = [PoolInputs(pool.window, task_rows, capacity) for pool in capacity.pools]

    def fill(self, segments: Sequence[Segment]) -> None:
        ids: list[int] = []
        positions: list[int] = []
        outputs: list[int] = []
        for segment in segments:
            outputs += [len(ids) + position - segment.start for position in segment.outputs]
            if segment.embeddings is not None:
                rows = [len(ids) + index for index, token in enumerate(segment.tokens) if token == EMBEDDED]
                self.embeddings[rows, : segment.embeddings.shape[1]] = segment.embeddings
            ids += segment.tokens
            positions += range(segment.start, segment.start + len(segment.tokens))
        self.ids[: len(ids)], self.positions[: len(ids)] = ids, positions
        self.output_rows[: len(outputs)] = outputs
        self.token_count[0], self.output_count[0] = len(ids), len(outputs)
        for index, pool in enumerate(self.pools):
            pool.fill(segments, index)
