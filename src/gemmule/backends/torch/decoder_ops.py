"""The decoder's ops, for one step. None of them reads a tensor back to the host."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from gemmule.backends.inputs import StepInputs
from gemmule.backends.torch.attention import LayerCache
from gemmule.backends.torch.fallbacks import Fallbacks
from gemmule.backends.torch.layer_table import LayerTable
from gemmule.backends.torch.ops import TorchOps, rotate_heads, rotations
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.weights import Weights
from gemmule.nn.ops import DecoderOps
from gemmule.spec import EXPERT_MATRICES, AttentionSpec, ModelSpec, RopeSpec

Attend = Callable[[torch.Tensor, LayerCache, AttentionSpec], torch.Tensor]
EXPERT_TILE_ROWS = 128
GRAPH_ROWS = 64  # the most rows of logits from a CUDA graph
PROMPT_ROWS = 512  # the most tokens in a step that a graph replays


class AbortedError(Exception):
    pass


@dataclass(frozen=True)
class Decoder:
    """What lasts from step to step."""

    spec: ModelSpec
    weights: Weights
    options: TensorOptions
    caches: Sequence[LayerCache]
    frequencies: Mapping[tuple[RopeSpec, int], torch.Tensor]  # by head size too
    aborted: threading.Event
    states: torch.Tensor | None = None  # where a drafter wants the final hidden states, a row for each row of logits
    table: LayerTable | None = None
    fallbacks: Fallbacks = field(default_factory=Fallbacks)


class TorchDecoderOps(TorchOps, DecoderOps[torch.Tensor]):
    def __init__(
        self, decoder: Decoder, inputs: StepInputs[torch.Tensor], attends: Mapping[tuple[int | None, bool], Attend]
    ) -> None:
        """`attends` has the keys of the inputs' metadata."""
        super().__init__(decoder.weights, decoder.options, decoder.spec.norm_epsilon)
        self._decoder, self._spec, self._inputs, self._attends = decoder, decoder.spec, inputs, attends
        self._rotations: dict[tuple[RopeSpec, int, bool], tuple[torch.Tensor, torch.Tensor]] = {}

    def embed(self, table: str, scale: float) -> torch.Tensor:
        rows = self.look_up(table, self._inputs.ids) * scale
        given = self._inputs.embeddings
        return rows if given is None else rows.index_copy_(0, *given)

    def attention(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, norms: tuple[str, str] | None
    ) -> torch.Tensor:
        if self._decoder.aborted.is_set():
            raise AbortedError
        spec = self._spec.layers[layer].attention
        query = self._rotate_and_cache(query, key, value, layer, norms)
        return self._attends[spec.window, False](query, self._decoder.caches[layer], spec).flatten(1)

    def _rotate_and_cache(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, norms: tuple[str, str] | None
    ) -> torch.Tensor:
        """Returns the queries."""
        spec, cache = self._spec.layers[layer].attention, self._decoder.caches[layer]
        key = self._rotated(key, spec, norms[1] if norms else None)
        value = value.unflatten(1, (-1, spec.head_size))
        # A hidden key's value is multiplied by zero, so a NaN in a page would reach the page's next user.
        value = (self.rms_norm(value, None) if spec.value_norm else value).nan_to_num(0, 0, 0)
        slots = self._inputs.columns[spec.window, False][3]
        for pages, rows in ((cache.keys, key), (cache.values, value)):
            pages.flatten(1, 2).index_copy_(1, slots, rows.to(pages.dtype).transpose(0, 1))
        return self._rotated(query, spec, norms[0] if norms else None)

    def shared_attention(self, query: torch.Tensor, layer: int, norm: str) -> torch.Tensor:
        spec, cache = self._spec.layers[layer].attention, self._decoder.caches[layer]
        attend = self._attends[spec.window, self._inputs.outputs is not None]
        return attend(self._shared_queries(query, spec, norm), cache, spec).flatten(1) if len(query) else query

    def _shared_queries(self, query: torch.Tensor, spec: AttentionSpec, norm: str) -> torch.Tensor:
        return self._rotated(query, spec, norm)

    def _rotated(self, x: torch.Tensor, spec: AttentionSpec, norm: str | None) -> torch.Tensor:
        heads = x.unflatten(1, (-1, spec.head_size))
        return rotate_heads(self.rms_norm(heads, norm) if norm else heads, *self._rotations_for(spec))

    def _rotations_for(self, spec: AttentionSpec) -> tuple[torch.Tensor, torch.Tensor]:
        key = (spec.rope, spec.head_size, spec.reads_layer is not None)
        if key not in self._rotations:
            positions = self._inputs.positions if spec.reads_layer is None else self.wanted_rows(self._inputs.positions)
            counted = (positions + self._spec.first_position).float()
            self._rotations[key] = rotations(counted[:, None, None] * self._decoder.frequencies[key[:2]])
        return self._rotations[key]

    def wanted_rows(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._inputs.outputs is None else x.index_select(0, self._inputs.outputs)

    def soft_cap(self, x: torch.Tensor, cap: float) -> torch.Tensor:
        return x.div_(cap).tanh_().mul_(cap)

    def keep_states(self, x: torch.Tensor) -> None:
        """At a fixed address, so that a replayed graph leaves them there too."""
        states = self._decoder.states
        if states is not None and len(x) <= len(states):
            states[: len(x)] = x

    def stored_rows(self, table: str) -> torch.Tensor:
        assert self._decoder.table and self._inputs.table_rows is not None
        return self._decoder.table.decoded(self._inputs.table_rows)

    def columns(self, x: torch.Tensor, start: int, count: int) -> torch.Tensor:
        return x[:, start : start + count]

    def embed_from(self, table: str, first: int, x: torch.Tensor) -> torch.Tensor:
        ids = self._inputs.ids - first
        return torch.where(ids[:, None] < 0, x, self.look_up(table, ids.clamp(min=0)))

    def add_weighted(
        self, x: torch.Tensor, terms: Sequence[torch.Tensor], factors: torch.Tensor, start: int, offset: float = 0.0
    ) -> torch.Tensor:
        own = factors[:, start : start + len(terms), None] + offset
        return x + (torch.stack(list(terms), 1) * own).sum(1)

    def with_magnitude(self, x: torch.Tensor, like: torch.Tensor, least: float) -> torch.Tensor:
        return x * (_mean_square(like) / _mean_square(x).clamp(min=least)).sqrt()

    def excess(self, x: torch.Tensor, deviations: float) -> torch.Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return (centred - deviations * _mean_square(centred).sqrt()).relu()

    def times(self, x: torch.Tensor, weight: str) -> torch.Tensor:
        return x * self._dense(weight)

    def experts(self, x: torch.Tensor, scores: torch.Tensor, layer: int) -> torch.Tensor:
        """Rows are sorted into tiles of one expert each, so that no size depends on what the router chose."""
        if not len(x):
            return x
        spec = self._spec.layers[layer]
        at = f"layers.{layer}."
        assert spec.experts
        count, chosen = spec.experts.count, spec.experts.chosen
        best, picks = scores.topk(chosen)
        height = min(EXPERT_TILE_ROWS, max(1, picks.numel() // count))
        rows, owners = _tiled(picks.flatten(), count, height)
        tiles = x.new_zeros((len(owners), height, x.shape[1]), dtype=self._options.dtype)
        tiles.flatten(0, 1).index_copy_(0, rows, x.to(tiles.dtype)[:, None].expand(-1, chosen, -1).flatten(0, 1))
        gate, up, down = (self._tensors[at + name] for name in EXPERT_MATRICES)
        product = partial(self._matmuls.chosen_products, count=count, owners=owners)
        tiles = self.activate(product(tiles, gate), spec.activation, times=product(tiles, up))
        tiles = product(tiles, down)
        weights = best.softmax(-1) * self._dense(at + "expert_scales")[picks]
        return (tiles.flatten(0, 1)[rows.view_as(picks)] * weights[:, :, None]).sum(1)


def _mean_square(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean(-1, keepdim=True)


def _tiled(picks: torch.Tensor, experts: int, height: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pick's row among all tiles, and each tile's expert."""
    ordered, order = picks.sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(experts + 1, device=picks.device))
    tile_counts = (bounds.diff() + height - 1) // height
    tile_ends = tile_counts.cumsum(0)
    rows = ((tile_ends - tile_counts) * height - bounds[:-1])[ordered] + torch.arange(len(picks), device=picks.device)
    tiles = torch.arange(min(len(picks), len(picks) // height + experts), device=picks.device)
    owners = torch.searchsorted(tile_ends, tiles, right=True).clamp_(max=experts - 1)
    return torch.empty_like(rows).index_copy_(0, order, rows), owners
