"""The `Backend` that runs a model on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.inputs import StepInputs
from gemmule.backends.cpu.kv_cache import allocate_cache
from gemmule.backends.cpu.ops import RecordingOps
from gemmule.backends.cpu.plan import Plan
from gemmule.backends.cpu.pool import shared_pool
from gemmule.backends.cpu.weights import load_weights
from gemmule.codecs.tensor import Tensor
from gemmule.models.decoder import decode
from gemmule.spec import ModelSpec
from gemmule.step import Capacity, Segment


class CpuBackend:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        capacity: Capacity,
        *,
        compiler: Compiler,
        threads: int,
        quantize: str | None = None,
        exact: bool = False,  # float32 activations and cache
    ) -> None:
        shared_pool()  # refuses a forked process before it can wait on a lock that its parent held
        weights = load_weights(tensors, quantize, compiler, threads)
        self._inputs = StepInputs(spec, capacity)
        ops = RecordingOps(spec, weights, allocate_cache(spec, capacity, exact), self._inputs, compiler.target, exact)
        logits = decode(ops, spec)
        self._plan = Plan(compiler, threads, ops.calls, [logits.memory])
        self._logits = self._plan.memory[logits.memory].view(np.float32).reshape(-1, logits.stride)[:, : logits.width]

    def step(self, segments: Sequence[Segment]) -> NDArray[np.float32] | None:
        self._inputs.fill(segments)
        return self._logits[: self._inputs.output_count[0]] if self._plan.run() else None

    def abort(self) -> None:
        self._plan.abort()
