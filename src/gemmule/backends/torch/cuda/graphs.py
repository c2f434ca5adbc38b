"""CUDA graphs for steps of few tokens, which would otherwise spend most of their time launching kernels."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gemmule.backends.inputs import StepInputs
from gemmule.backends.torch.cuda import attention
from gemmule.backends.torch.decoder_ops import GRAPH_ROWS, PROMPT_ROWS, Decoder, TorchDecoderOps
from gemmule.core.step import EMBEDDED, Capacity, Segment, pages_for
from gemmule.nn.network import Network

ALIGNMENT = 64
Tiles = tuple[torch.Tensor, torch.Tensor]  # lone and tall
Staged = tuple[StepInputs[torch.Tensor], Tiles, list[int]]  # with the wanted rows of logits

_capturing = threading.Lock()  # a capture begins by waiting for the whole device, which would break another


class _Stage:
    """Inputs at fixed addresses on the device, which arrive in one copy."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._host = np.zeros(size, np.uint8)
        self._memory = memory = torch.zeros(size, dtype=torch.uint8, device=device)
        self._end = 0

        @lru_cache(1024)  # making the views anew would be a third of the host's work for a decoded token
        def view(start: int, stop: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> torch.Tensor:
            return memory[start:stop].view(getattr(torch, dtype.name)).view(shape)

        self._view = view

    def put(self, array: NDArray[Any]) -> torch.Tensor:
        start, stop = self._end, self._end + array.nbytes
        self._host[start:stop], self._end = array.reshape(-1).view(np.uint8), stop + -stop % ALIGNMENT
        return self._view(start, stop, array.dtype, array.shape)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Puts begin at the same address, whatever became of the last ones, and are sent at the end."""
        self._end = 0
        yield
        self._memory[: self._end].copy_(torch.from_numpy(self._host[: self._end]))


def _counts(segments: Sequence[Segment]) -> tuple[int, int]:
    return sum(len(segment.tokens) for segment in segments), sum(len(segment.outputs) for segment in segments)


def _padded_size(segments: Sequence[Segment]) -> tuple[int, int]:
    """The rows and outputs of a step's graph. A short step has a power of two of both.

    A long one has 96, 128, 192, 256... rows, and a power of four of outputs, at least one for each sequence.
    """
    rows, wanted = _counts(segments)
    if rows <= GRAPH_ROWS:
        return (1 << (rows - 1).bit_length(),) * 2
    outputs = 4 ** -(-(max(wanted, len(segments)) - 1).bit_length() // 2)
    rows += outputs - wanted
    return rows + -rows % (1 << (rows - 1).bit_length() - 2), outputs


def _padded(tiles: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return np.concatenate([tiles, np.zeros((count - len(tiles), 2), np.int64)])


class Graphs:
    """Steps are padded to a few sizes, each with a graph of its own. Spare rows work on a spare page."""

    def __init__(self, network: Network, ops: type[TorchDecoderOps], decoder: Decoder, capacity: Capacity) -> None:
        self._network, self._ops, self._table = network, ops, decoder.table
        self._decoder = replace(decoder, aborted=threading.Event())  # an abort inside a capture would spoil it
        device, pools = decoder.options.device, len(capacity.pools)
        row_bytes = 16 + 64 * pools + (4 * self._table.width if self._table else 0)
        table_bytes = 16 * pools * (pages_for(capacity.context) + pages_for(PROMPT_ROWS))
        self._stage = _Stage(PROMPT_ROWS * row_bytes + (GRAPH_ROWS + 1) * (table_bytes + ALIGNMENT), device)
        self._tile_stage = _Stage(32 * PROMPT_ROWS, device)
        self._spare_pages = [[pool.pages] * pages_for(PROMPT_ROWS) for pool in capacity.pools]
        self.spare = Segment(0, [0], self._spare_pages, [0])
        self._lone_tiles = decoder.options.put(np.stack([np.arange(GRAPH_ROWS), np.ones(GRAPH_ROWS, np.int64)], 1))
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}  # by their rows and their outputs

    @staticmethod
    def takes(segments: Sequence[Segment]) -> bool:
        rows, outputs = _padded_size(segments)
        fits = rows <= PROMPT_ROWS and outputs <= GRAPH_ROWS
        return fits and not any(EMBEDDED in segment.tokens for segment in segments)

    def run(self, segments: Sequence[Segment]) -> tuple[torch.Tensor, list[int]]:
        """Rows of logits, and which of them were wanted."""
        size = rows, outputs = _padded_size(segments)
        with self._stage.filling():
            inputs, tiles, wanted = self._short(segments, rows) if rows == outputs else self._long(segments, *size)
        if size not in self._graphs:
            self._graphs[size] = self._captured(self._stepper(inputs, tiles, outputs))
        self._graphs[size]()
        return self._logits[: max(wanted, default=-1) + 1], wanted

    def _short(self, segments: Sequence[Segment], size: int) -> Staged:
        """Every row attends alone, and gets logits."""
        wanted, whole, rows = [], [], 0
        for segment in segments:
            wanted += [rows + position - segment.start for position in segment.outputs]
            whole.append(replace(segment, outputs=range(segment.start, segment.start + len(segment.tokens))))
            rows += len(segment.tokens)
        inputs = StepInputs(self._decoder.spec, whole + [self.spare] * (size - rows), self._table, self._stage.put)
        return inputs, self._alone(size), wanted

    def _long(self, segments: Sequence[Segment], size: int, outputs: int) -> Staged:
        """One more sequence has the spare rows and outputs. Empty tiles make up the most that such a step can have."""
        rows, wanted = _counts(segments)
        if rows < size:
            segments = [*segments, Segment(0, [0] * (size - rows), self._spare_pages, range(outputs - wanted))]
        inputs = StepInputs(self._decoder.spec, segments, self._table, self._stage.put)
        lone, tall = inputs.metadata[self._decoder.spec.windows[0], False].tiles(attention.TILE_ROWS)
        lone, tall = _padded(lone, outputs + 1), _padded(tall, size // attention.TILE_ROWS + outputs)
        with self._tile_stage.filling():
            tiles = self._tile_stage.put(lone), self._tile_stage.put(tall)
        return inputs, tiles, list(range(wanted))

    def _alone(self, rows: int) -> Tiles:
        return self._lone_tiles[:rows], self._lone_tiles[:0]

    @cached_property
    def _logits(self) -> torch.Tensor:
        """All graphs leave theirs here, so that none holds memory between its steps."""
        return torch.empty((GRAPH_ROWS, self._decoder.spec.vocabulary_size), device=self._decoder.options.device)

    @cached_property
    def _stream_and_memory(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(self._decoder.options.device), torch.cuda.graph_pool_handle()

    def _stepper(self, inputs: StepInputs[torch.Tensor], tiles: Tiles, outputs: int) -> Callable[[], object]:
        attends = {
            (window, wanted_only): partial(
                attention.attend, columns, inputs.tables, self._alone(outputs) if wanted_only else tiles
            )
            for (window, wanted_only), columns in inputs.columns.items()
        }
        logits = self._logits[:outputs]
        return lambda: logits.copy_(self._network.forward(self._ops(self._decoder, inputs, attends)))

    def _captured(self, step: Callable[[], object]) -> Callable[[], None]:
        graph, (stream, memory) = torch.cuda.CUDAGraph(), self._stream_and_memory
        with _capturing:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # compiles the kernels. Running a step twice writes the same keys twice
            was_collecting = gc.isenabled()
            gc.disable()  # freeing another model's graph is forbidden during a capture
            try:
                with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                    step()
            finally:
                if was_collecting:
                    gc.enable()
        return graph.replay
