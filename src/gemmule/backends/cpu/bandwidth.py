"""How fast the pool's threads can read memory, which bounds decoding."""

import time

import numpy as np

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels.kernel import CACHE_LINE, Int, Ints, Kernel, Worker
from gemmule.backends.cpu.kernels.matmul import PREFETCH_BYTES
from gemmule.backends.cpu.lang import I32, Var, const, loop
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.plan import Call, Plan

TILE_WORDS = 1 << 16
PASSES = 5


def _read(worker: Worker, words: Ints, sums: Ints, tiles: Int) -> None:
    lanes = worker.target.lanes
    with worker.tiles(tiles) as tile:
        total = Var(const(0, I32, lanes))
        with loop(tile * TILE_WORDS, (tile + 1) * TILE_WORDS, CACHE_LINE // 4) as index:
            words.prefetch(index + PREFETCH_BYTES // 4)
            for lane in range(0, CACHE_LINE // 4, lanes):
                total.value += words.load(index + lane, lanes)
        sums.store(tile, total.value.sum())


def read_bandwidth(threads: int, byte_count: int) -> float:
    """Bytes a second: the best of a few passes."""
    tiles = max(1, byte_count // (4 * TILE_WORDS))
    memory = allocate(tiles * TILE_WORDS * 4)
    memory.fill(1)
    call = Call(Kernel.of(_read), (memory, np.zeros(tiles, np.int32), tiles))
    plan = Plan(Compiler.from_environment(), threads, [call])
    seconds = []
    for _ in range(PASSES):
        start = time.perf_counter()
        plan.run()
        seconds.append(time.perf_counter() - start)
    return memory.nbytes / min(seconds)
