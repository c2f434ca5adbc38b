"""The `Backend` that runs a model through PyTorch."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from gemmule.backends.inputs import AttentionMetadata, StepInputs
from gemmule.backends.paging import cache_owners
from gemmule.backends.torch.attention import LayerCache, PlainAttention
from gemmule.backends.torch.audio_ops import TorchAudioOps
from gemmule.backends.torch.decoder_ops import GRAPH_ROWS, AbortedError, Attend, Decoder, TorchDecoderOps
from gemmule.backends.torch.drafter import Attends, DraftedModel, TorchDrafter
from gemmule.backends.torch.layer_table import LayerTable
from gemmule.backends.torch.logits import StepLogits, TorchLogits
from gemmule.backends.torch.ops import TorchOps
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.packed import PackedMatrix
from gemmule.backends.torch.vision_ops import TorchVisionOps
from gemmule.backends.torch.weights import AdaptedWeights, Weights
from gemmule.codecs.tensor import Tensor
from gemmule.core.logits import Floats, Logits
from gemmule.core.step import PAGE_TOKENS, Capacity, Segment
from gemmule.nn.audio_ops import NORM_EPSILON
from gemmule.nn.drafter import DrafterNetwork
from gemmule.nn.network import Network
from gemmule.nn.ops import rope_frequencies
from gemmule.spec import AUDIO, LAYER_TABLE, VISION, AttentionSpec, ModelSpec

if TYPE_CHECKING:
    from gemmule.backends.torch.cuda.graphs import Graphs

GRAPHS = "CUDA graphs"


@dataclass
class Shared:
    """What a model's adapters use together with it."""

    capacity: Capacity
    ops: type[TorchDecoderOps] = TorchDecoderOps
    triton_attention: bool = False
    encoding: threading.Lock = field(default_factory=threading.Lock)
    output_rows: Sequence[int] = ()  # of the latest step, with or without an adapter


class TorchBackend:
    def __init__(self, network: Network, decoder: Decoder, shared: Shared, uses_graphs: bool = False) -> None:
        self._network = network
        self._spec = network.spec
        self._decoder = decoder
        self._weights = decoder.weights
        self._options = decoder.options
        self._shared = shared
        self._graphs = self._new_graphs() if uses_graphs else None

    @staticmethod
    def start(network: Network, weights: Weights, capacity: Capacity) -> "TorchBackend":
        spec, options = network.spec, weights.options
        with options.working():
            weights.load()
            table = LayerTable(weights.stored[LAYER_TABLE], spec.pad_token, options) if spec.layer_table_rows else None
            ropes = {(layer.attention.rope, layer.attention.head_size) for layer in spec.layers}
            frequencies = {key: options.put(rope_frequencies(*key)) for key in ropes}
            caches = _caches(spec, capacity, options)
            states = None
            if network.has_drafter:
                states = torch.zeros((max(capacity.step_outputs, GRAPH_ROWS), spec.hidden_size), device=options.device)
        decoder = Decoder(spec, weights, options, caches, frequencies, threading.Event(), states, table)
        return TorchBackend(network, decoder, Shared(capacity))

    def adapted(self, network: Network, tensors: Mapping[str, Tensor], formats: Mapping[str, str]) -> "TorchBackend":
        weights = AdaptedWeights(self._weights, tensors, formats)
        with self._options.working():
            weights.load()
        decoder = replace(self._decoder, spec=network.spec, weights=weights)
        return TorchBackend(network, decoder, self._shared, uses_graphs=self._graphs is not None)

    def step(self, segments: Sequence[Segment]) -> list[Logits] | None:
        def without_a_graph() -> tuple[torch.Tensor, list[int]]:
            rows = self._forward(segments)
            return rows, list(range(len(rows)))

        with self._stepping():
            try:
                if self._graphs and self._graphs.takes(segments):
                    replay = partial(self._graphs.run, segments)
                    is_long = sum(len(segment.tokens) for segment in segments) > GRAPH_ROWS
                    rows, wanted = self._decoder.fallbacks.run(GRAPHS, replay, without_a_graph, is_long)
                else:
                    rows, wanted = without_a_graph()
            except AbortedError:
                return None
        self._shared.output_rows = wanted
        logits = StepLogits(rows)
        return [TorchLogits(logits, row) for row in wanted]

    def hidden_states(self, segments: Sequence[Segment]) -> NDArray[np.float32] | None:
        return self._on_host(lambda: self._forward(segments))

    def probe(self, segments: Sequence[Segment], layers: tuple[int, ...]) -> NDArray[np.float32] | None:
        return self._on_host(lambda: torch.stack(self._network.probed(self._step_ops(segments), layers), 1).float())

    def _on_host(self, compute: Callable[[], torch.Tensor]) -> NDArray[np.float32] | None:
        with self._stepping():
            try:
                return np.asarray(compute().cpu().numpy())
            except AbortedError:
                return None

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        self._decoder.aborted.clear()
        with self._options.working():
            yield
        self._decoder.fallbacks.report()

    def _forward(self, segments: Sequence[Segment]) -> torch.Tensor:
        return self._network.forward(self._step_ops(segments))

    def _step_ops(self, segments: Sequence[Segment]) -> TorchDecoderOps:
        inputs = StepInputs(self._spec, segments, self._decoder.table, self._options.put)
        return self._shared.ops(self._decoder, inputs, self._attends(self._spec, inputs))

    def abort(self) -> None:
        self._decoder.aborted.set()

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        with self._options.working():
            ops = TorchOps(self._weights, self._options, self._spec.norm_epsilon)
            rows = ops.look_up("embedding", self._options.put(np.maximum(tokens, 0))) * self._spec.embedding_scale
            return np.asarray(rows.cpu().numpy())

    def encode_views(self, views: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
        spec = self._spec.vision
        assert spec is not None
        with self._shared.encoding, self._options.working():
            self._weights.load(VISION)
            ops = (TorchVisionOps(spec, self._weights, self._options, view) for view in views)
            tokens = [self._network.image_tokens(each) for each in ops]
            return np.asarray(torch.cat(tokens).cpu().numpy())

    def encode_audio(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        with self._shared.encoding, self._options.working():
            self._weights.load(AUDIO)
            return self._network.audio_tokens(TorchAudioOps(self._weights, self._options, NORM_EPSILON), features)

    def drafter(
        self, network: DrafterNetwork, tensors: Mapping[str, Tensor], formats: Mapping[str, str]
    ) -> TorchDrafter:
        weights = Weights(tensors, formats, self._options, self._weights.recoder)
        return TorchDrafter(network, weights, DraftedModel(self._decoder, self._state, self._attends))

    def _state(self, output: int) -> Floats | None:
        states = self._decoder.states
        if states is None or len(self._shared.output_rows) > len(states):
            return None
        return np.array(states[self._shared.output_rows[output]].cpu().numpy())

    def _attends(self, spec: ModelSpec, inputs: StepInputs[torch.Tensor]) -> Attends:
        heads = max(layer.attention.heads for layer in spec.layers)

        def attend_with(metadata: AttentionMetadata, columns: torch.Tensor) -> Attend:
            plain = cache(lambda: PlainAttention(metadata, inputs.host_tables, self._options, heads))
            if not self._shared.triton_attention:
                return plain()
            from gemmule.backends.torch.cuda import attention

            kernel = partial(attention.attend, columns, inputs.tables, attention.tiles_of(metadata, self._options))

            def attend(query: torch.Tensor, pages: LayerCache, own: AttentionSpec) -> torch.Tensor:
                return self._decoder.fallbacks.run(
                    f"Triton's attention for heads of {own.head_size}",
                    lambda: kernel(query, pages, own),
                    lambda: plain()(query, pages, own),
                )

            return attend

        return {key: attend_with(metadata, inputs.columns[key]) for key, metadata in inputs.metadata.items()}

    def start_triton(self, attention_only: bool) -> None:
        """As much of it as works. Triton is not on Windows, and wants a C compiler and a recent GPU."""
        with self._stepping():
            self._decoder.fallbacks.run("Triton", partial(self._start_triton, attention_only), lambda: None)

    def _start_triton(self, attention_only: bool) -> None:
        if not attention_only:
            self._start_kernels()
        if not self._spec.pooling:
            graphs = self._new_graphs()
            self._shared.triton_attention = True
            # A graph needs Triton's attention, since the sizes in the plain one change with the context.
            if self._decoder.fallbacks.run(GRAPHS, lambda: graphs.run([graphs.spare]), lambda: None):
                self._graphs = graphs

    def _start_kernels(self) -> None:
        packed = {each.layout: each for each in self._weights.tensors.values() if isinstance(each, PackedMatrix)}
        if self._spec.pooling and not packed:
            return
        from gemmule.backends.torch.cuda.fused import FusedDecoderOps
        from gemmule.backends.torch.cuda.matmuls import TritonMatmuls

        matmuls = TritonMatmuls(self._decoder.fallbacks)
        for matrix in packed.values():
            matmuls.check(matrix)
        self._weights.matmuls = matmuls
        if not self._spec.pooling:
            self._shared.ops = FusedDecoderOps

    def _new_graphs(self) -> "Graphs":
        """Each graph is captured by the first step that needs it."""
        from gemmule.backends.torch.cuda.graphs import Graphs

        return Graphs(self._network, self._shared.ops, self._decoder, self._shared.capacity)


def _caches(spec: ModelSpec, capacity: Capacity, options: TensorOptions) -> list[LayerCache]:
    """With a spare page after the engine's."""
    pages = {pool.window: pool.pages + 1 for pool in capacity.pools}
    owners = cache_owners(spec)
    caches = {}
    for owner in set(owners):
        attention = spec.layers[owner].attention
        shape = (attention.kv_heads, pages[attention.window], PAGE_TOKENS, attention.head_size)
        caches[owner] = LayerCache(options.zeros(*shape), options.zeros(*shape))
    return [caches[owner] for owner in owners]
