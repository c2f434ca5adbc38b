"""`Ops` that record kernel calls. Tracing a model through them once yields the plan of every step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.inputs import StepInputs
from gemmule.backends.cpu.kernels import activations, attention, matmul, rope, rows
from gemmule.backends.cpu.kernels.activations import Record
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import STRIP, IntegerLayout, padded
from gemmule.backends.cpu.kv_cache import LayerCache
from gemmule.backends.cpu.plan import Argument, Call, Temporary
from gemmule.backends.cpu.targets import Target
from gemmule.backends.cpu.weights import Weights
from gemmule.models.ops import Ops, rope_frequencies
from gemmule.spec import Activation, ModelSpec, RopeSpec

NO_WINDOW = 1 << 30


@dataclass(frozen=True, eq=False)
class Rows:
    memory: Temporary
    width: int
    count: NDArray[np.int64]  # how many rows this step has
    capacity: int

    @staticmethod
    def new(width: int, count: NDArray[np.int64], capacity: int) -> "Rows":
        return Rows(Temporary(capacity * padded(width) * 4), width, count, capacity)

    @property
    def stride(self) -> int:
        return padded(self.width)

    def like(self, width: int | None = None) -> "Rows":
        return Rows.new(width or self.width, self.count, self.capacity)


class RecordingOps(Ops[Rows]):
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        caches: Sequence[LayerCache],
        inputs: StepInputs,
        target: Target,
        exact: bool,
    ) -> None:
        self.calls: list[Call] = []
        self._spec, self._weights, self._caches, self._inputs = spec, weights, caches, inputs
        self._target, self._exact = target, exact
        self._no_bias = np.zeros(max(padded(matrix.rows) for matrix in weights.matrices.values()), np.float32)
        self._rotations: dict[tuple[RopeSpec, int], Temporary] = {}

    def embed(self, table: str, scale: float) -> Rows:
        inputs, matrix = self._inputs, self._weights.matrices[table]
        out = Rows.new(self._spec.hidden_size, inputs.token_count, len(inputs.ids))
        arguments = (inputs.ids, matrix.packed, inputs.embeddings, out.memory, out.count, matrix.strips, scale)
        self._call(rows.embed, *arguments, layout=matrix.layout)
        return out

    def linear(self, x: Rows, matrix: str) -> Rows:
        return self.project(x, [matrix])[0]

    def project(self, x: Rows, matrices: Sequence[str]) -> list[Rows]:
        """The matrices share quantized copies of x, and threads go from one to the next without waiting."""
        strips = x.stride // STRIP
        records = {name: self._record_for(name) for name in matrices}
        copies = {record: Temporary(x.capacity * strips * record.size) for record in records.values() if record}
        self._together(
            Call(Kernel.of(activations.quantize, record=record), (x.memory, copy, x.count, strips))
            for record, copy in copies.items()
        )
        results, calls = [], []
        for name in matrices:
            matrix, bias = self._weights.matrices[name], self._weights.vectors.get(f"{name}.bias", self._no_bias)
            results.append(out := x.like(matrix.rows))
            record = records[name]
            body, source = (matmul.integer_matmul, copies[record]) if record else (matmul.float_matmul, x.memory)
            arguments = (source, matrix.packed, bias, out.memory, x.count, matrix.bands, strips)
            calls.append(Call(Kernel.of(body, layout=matrix.layout), arguments))
        self._together(calls)
        return results

    def _record_for(self, matrix: str) -> Record | None:
        layout = self._weights.matrices[matrix].layout
        return Record.of(self._target, layout) if isinstance(layout, IntegerLayout) and not self._exact else None

    def rms_norm(self, x: Rows, weight: str) -> Rows:
        out, vector = x.like(), self._weights.vectors[weight]
        self._call(rows.rms_norm, x.memory, vector, out.memory, x.count, x.stride, x.width, self._spec.norm_epsilon)
        return out

    def add(self, x: Rows, y: Rows) -> Rows:
        out = x.like()
        self._call(rows.add, x.memory, y.memory, out.memory, x.count, x.stride)
        return out

    def gate(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        out = gate.like()
        self._call(rows.gate, gate.memory, up.memory, out.memory, gate.count, gate.stride, activation=activation)
        return out

    def attention(self, query: Rows, key: Rows, value: Rows, layer: int, norms: tuple[str, str] | None) -> Rows:
        spec, cache = self._spec.layers[layer].attention, self._caches[layer]
        heads, pool = cache.heads, self._inputs.pools[cache.pool]
        pages = (self._inputs.positions, pool.table_starts, pool.page_tables, cache.memory)
        norm_weights = [self._weights.vectors[name] for name in norms] if norms else [self._no_bias] * 2
        rotations, rotated, out = self._rotations_for(spec.rope, heads.size), query.like(), query.like()
        partials = Temporary(pool.partial_capacity * heads.queries * attention.partial_floats(heads) * 4)
        self._call(
            rope.rotate_and_cache,
            *(query.memory, key.memory, value.memory, *norm_weights, rotations, *pages, rotated.memory),
            *(query.count, cache.page_stride, spec.scale, self._spec.norm_epsilon),
            heads=heads,
            normalise=norms is not None,
        )
        self._call(
            attention.attend,
            *(rotated.memory, pool.tasks, *pages, partials),
            *(pool.task_count, cache.page_stride, spec.window or NO_WINDOW, spec.soft_cap or 0.0),
            heads=heads,
            capped=spec.soft_cap is not None,
        )
        self._call(attention.finish_attention, partials, pool.partial_starts, out.memory, out.count, heads=heads)
        return out

    def wanted_rows(self, x: Rows) -> Rows:
        inputs = self._inputs
        out = Rows.new(x.width, inputs.output_count, len(inputs.output_rows))
        self._call(rows.gather, x.memory, inputs.output_rows, out.memory, out.count, x.stride)
        return out

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        out = x.like()
        self._call(rows.soft_cap, x.memory, out.memory, x.count, x.stride, cap)
        return out

    def _rotations_for(self, spec: RopeSpec, size: int) -> Temporary:
        """Computed once a step, for all layers that rotate alike."""
        if (spec, size) not in self._rotations:
            inputs = self._inputs
            table = self._rotations[spec, size] = Temporary(len(inputs.ids) * size * 4)
            frequencies = rope_frequencies(spec, size)
            self._call(rope.rotations, inputs.positions, frequencies, table, inputs.token_count, size=size)
        return self._rotations[spec, size]

    def _together(self, independent: Iterable[Call]) -> None:
        calls = list(independent)
        self.calls += [replace(call, wait=call is calls[-1]) for call in calls]

    def _call(self, body: Callable[..., None], *arguments: Argument, **options: Any) -> None:
        self.calls.append(Call(Kernel.of(body, **options), arguments))
