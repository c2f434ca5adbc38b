"""The decoder's ops."""

from collections.abc import Sequence

from gemmule.backends.cpu.inputs import StepInputs
from gemmule.backends.cpu.kernels import rope, rows
from gemmule.backends.cpu.kernels.activations import Rounding
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.matmul import Gate
from gemmule.backends.cpu.kv_cache import LayerCache
from gemmule.backends.cpu.ops import UNUSED, Machine, Pages, RecordingOps, Rows
from gemmule.backends.cpu.plan import Argument, Call, Temporary
from gemmule.backends.cpu.weights import Weights
from gemmule.models.ops import DecoderOps, rope_frequencies
from gemmule.spec import LORA_DOWN, Activation, ModelSpec, RopeSpec


class RecordingDecoderOps(RecordingOps, DecoderOps[Rows]):
    def __init__(
        self, spec: ModelSpec, weights: Weights, machine: Machine, caches: Sequence[LayerCache], inputs: StepInputs
    ) -> None:
        super().__init__(weights, machine, spec.norm_epsilon)
        self._spec, self._caches, self._inputs = spec, caches, inputs
        self._rotations: dict[tuple[RopeSpec, int], Temporary] = {}

    def embed(self, table: str, scale: float) -> Rows:
        inputs = self._inputs
        given = Rows(inputs.embeddings, self._spec.hidden_size, inputs.token_count, len(inputs.ids))
        return self._look_up(table, inputs.ids, given, scale)

    def attention(self, query: Rows, key: Rows, value: Rows, layer: int, norms: tuple[str, str] | None) -> Rows:
        spec, cache = self._spec.layers[layer].attention, self._caches[layer]
        pages = Pages(cache.heads, self._inputs.pools[cache.pool], cache.memory, cache.page_stride)
        rotations = self._rotations_for(spec.rope, spec.head_size)
        return self._attend(query, key, value, pages, spec.scale, norms=norms, rotations=rotations, cap=spec.soft_cap)

    def gated_mlp(self, x: Rows, gate: str, up: str, down: str, activation: Activation) -> Rows:
        matrices = self._weights.matrices
        if matrices[gate].layout != matrices[up].layout or any(
            name + LORA_DOWN in matrices for name in (gate, up, down)
        ):
            return super().gated_mlp(x, gate, up, down, activation)
        self._round(x, [gate])
        hidden, rounding = x.like(matrices[gate].rows), self._rounding_for(down)
        out = hidden.rounded.setdefault(rounding, hidden.room_for(rounding)) if rounding else hidden.memory
        self._calls.append(self._matmul(x, [gate, up], out, Gate(activation, rounding)))
        return self.linear(hidden, down)

    def add_norm(self, residual: Rows, update: Rows, update_norm: str | None, next_norm: str) -> tuple[Rows, Rows]:
        total, out, vectors, place = residual.like(), residual.like(), self._weights.vectors, len(self._calls)
        inputs = (residual.memory, update.memory, vectors[update_norm] if update_norm else UNUSED, vectors[next_norm])

        def record(rounding: Rounding | None, rounded: Argument) -> None:
            kernel = Kernel.of(rows.add_norm, normalise_update=update_norm is not None, rounding=rounding)
            sizes = (out.count, out.stride, out.width, self._epsilon)
            self._calls[place : place + 1] = [Call(kernel, (*inputs, total.memory, out.memory, rounded, *sizes))]

        record(None, UNUSED)
        self._can_round[out] = record
        return total, out

    def wanted_rows(self, x: Rows) -> Rows:
        inputs = self._inputs
        out = Rows.new(x.width, inputs.output_count, len(inputs.output_rows))
        self._call(rows.gather, x.memory, inputs.output_rows, out.memory, out.count, x.stride)
        return out

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        self._call(rows.soft_cap, x.memory, x.count, x.stride, cap)
        return x

    def _rotations_for(self, spec: RopeSpec, size: int) -> Temporary:
        """Computed once a step, for all layers that rotate alike."""
        if (spec, size) not in self._rotations:
            inputs = self._inputs
            table = self._rotations[spec, size] = Temporary(len(inputs.ids) * size * 4)
            arguments = (inputs.positions, rope_frequencies(spec, size), table, inputs.token_count)
            self._call(rope.rotations, *arguments, self._spec.first_position, size=size)
        return self._rotations[spec, size]
