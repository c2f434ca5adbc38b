"""The ops between a layer's matmuls, each as one kernel: even in a graph, a kernel costs microseconds to start.

They have run in Triton's interpreter, and never on a GPU.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from gemmule.backends.torch.attention import LayerCache
from gemmule.backends.torch.cuda import OPTIONS
from gemmule.backends.torch.decoder_ops import TorchDecoderOps
from gemmule.spec import Activation, AttentionSpec

GATE_BLOCK = 1024
NORM = "Triton's norm"


@triton.jit
def _inverse_rms(x: tl.tensor, size: tl.tensor, epsilon: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / size + epsilon)


@triton.jit
def _add_norm(
    residuals: tl.tensor,
    updates: tl.tensor,
    residual_stride: tl.tensor,
    update_stride: tl.tensor,
    update_norm: tl.tensor,
    next_norm: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    size: tl.tensor,
    width: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    is_inside = column < size
    residual = tl.load(residuals + row * residual_stride + column, is_inside, 0.0)
    update = tl.load(updates + row * update_stride + column, is_inside, 0.0)
    if update_norm is not None:
        update = update * _inverse_rms(update, size, epsilon) * tl.load(update_norm + column, is_inside, 0.0)
    total = (residual + update) * gain
    tl.store(totals + row * size + column, total, is_inside)
    if next_norm is not None:
        normed = total * _inverse_rms(total, size, epsilon) * tl.load(next_norm + column, is_inside, 0.0)
        tl.store(out + row * size + column, normed, is_inside)


@triton.jit
def _gate(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    size: tl.tensor,
    activation: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    x = tl.load(gates + row * gate_stride + column, column < size, 0.0)
    if activation == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        logit = x if activation == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
        share = 1 / (1 + tl.exp(tl.minimum(-logit, 80.0)))
    up = tl.load(ups + row * up_stride + column, column < size, 0.0)
    tl.store(out + row * size + column, x * share * up, column < size)


@triton.jit
def _rotated(
    heads: tl.tensor,
    is_inside: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    own = tl.arange(0, width)[None, :]
    partner = (own + size // 2) % size
    x, other = tl.load(heads + own, is_inside, 0.0), tl.load(heads + partner, is_inside, 0.0)
    if norm is not None:
        scale = _inverse_rms(x, size, epsilon)
        x, other = x * scale * tl.load(norm + own, own < size, 0.0), other * scale * tl.load(norm + partner)
    return x * cos + other * sin


@triton.jit(do_not_specialize=["head_stride"], do_not_specialize_on_alignment=["slots"])
def _rotate_and_cache(
    queries: tl.tensor,
    query_stride: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    slots: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    head_stride: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    epsilon: tl.tensor,
    value_norm: tl.constexpr,
    group: tl.constexpr,
    lanes: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A program takes one K/V head of one row, with its group of query heads. Without keys, it only rotates those."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    lane, dimension = tl.arange(0, lanes)[:, None], tl.arange(0, width)[None, :]
    is_inside = dimension < size
    cos = tl.load(cosines + row * size + dimension, is_inside, 0.0)
    sin = tl.load(sines + row * size + dimension, is_inside, 0.0)

    starts, is_query = (kv_head * group + lane) * size, is_inside & (lane < group)
    query = _rotated(queries + row * query_stride + starts, is_query, query_norm, cos, sin, epsilon, size, width)
    if keys is not None:  # every load comes before the first store, so that they are all under way at once
        at = (kv_head * head_stride + tl.load(slots + row)) * size + dimension
        value = tl.load(values + row * value_stride + kv_head * size + dimension, is_inside, 0.0)
        key = _rotated(keys + row * key_stride + kv_head * size, is_inside, key_norm, cos, sin, epsilon, size, width)
        if value_norm:
            value *= _inverse_rms(value, size, epsilon)
        tl.store(key_pages + at, key, is_inside)
        # A NaN or an infinity would reach the page's next user.
        tl.store(value_pages + at, tl.where(tl.abs(value) < 3e38, value, 0.0), is_inside)
    tl.store(out + row * tl.num_programs(1) * group * size + starts + dimension, query, is_query)


def _in_rows(x: torch.Tensor) -> torch.Tensor:
    """The kernels take any distance between rows, but none between columns."""
    return x if x.stride(1) == 1 else x.contiguous()


class FusedDecoderOps(TorchDecoderOps):
    """What only matmuls read is stored in their type at once."""

    def add_update(
        self, residual: torch.Tensor, update: torch.Tensor, update_norm: str | None, gain: float
    ) -> torch.Tensor:
        plain = partial(super().add_update, residual, update, update_norm, gain)
        return self._decoder.fallbacks.run(
            NORM, lambda: self._fused_add_norm(residual, update, update_norm, None, gain)[0], plain
        )

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor, update_norm: str | None, next_norm: str, gain: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        def plain() -> tuple[torch.Tensor, torch.Tensor]:
            total = TorchDecoderOps.add_update(self, residual, update, update_norm, gain)
            return total, self.rms_norm(total, next_norm)

        fused = partial(self._fused_add_norm, residual, update, update_norm, next_norm, gain)
        return self._decoder.fallbacks.run(NORM, fused, plain)

    def activate(self, x: torch.Tensor, activation: Activation, times: torch.Tensor | None = None) -> torch.Tensor:
        if times is None or x.shape != times.shape:
            return super().activate(x, activation, times)
        return self._gated(x.flatten(0, -2), times.flatten(0, -2), activation, torch.float32).view(x.shape)

    def gated_mlp(self, x: torch.Tensor, gate: str, up: str, down: str, activation: Activation) -> torch.Tensor:
        gates, ups = self.project(x, (gate, up))
        return self.linear(self._gated(gates, ups, activation, self._options.dtype), down)

    def _gated(
        self, gates: torch.Tensor, ups: torch.Tensor, activation: Activation, dtype: torch.dtype
    ) -> torch.Tensor:
        fused = partial(self._fused_gate, _in_rows(gates), _in_rows(ups), activation, dtype)
        plain = partial(super().activate, gates, activation, times=ups)
        return self._decoder.fallbacks.run("Triton's MLP gate", fused, plain)

    def _rotate_and_cache(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, norms: tuple[str, str] | None
    ) -> torch.Tensor:
        spec, cache = self._spec.layers[layer].attention, self._decoder.caches[layer]
        fused = partial(self._fused_rope, query, spec, norms or (None, None), (key, value, cache))
        plain = partial(super()._rotate_and_cache, query, key, value, layer, norms)
        return self._decoder.fallbacks.run(f"Triton's RoPE for heads of {spec.head_size}", fused, plain)

    def _shared_queries(self, query: torch.Tensor, spec: AttentionSpec, norm: str) -> torch.Tensor:
        fused = partial(self._fused_rope, query, spec, (norm, None), None)
        plain = partial(super()._shared_queries, query, spec, norm)
        return self._decoder.fallbacks.run(f"Triton's RoPE for heads of {spec.head_size}", fused, plain)

    def _fused_add_norm(
        self, residual: torch.Tensor, update: torch.Tensor, update_norm: str | None, next_norm: str | None, gain: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Without `next_norm`, both results are the sum."""
        residual, update, (rows, size) = _in_rows(residual), _in_rows(update), residual.shape
        total = out = residual.new_empty((rows, size))
        if next_norm:
            out = torch.empty_like(total, dtype=torch.float32 if next_norm == "final_norm" else self._options.dtype)
        norms = (self._tensors[name] if name else None for name in (update_norm, next_norm))
        if rows:
            _add_norm[(rows,)](
                *(residual, update, residual.stride(0), update.stride(0), *norms, total, out),
                *(float(gain), float(self._epsilon), size, triton.next_power_of_2(size)),
                num_warps=8,
                **OPTIONS,
            )
        return total, out

    def _fused_gate(
        self, gates: torch.Tensor, ups: torch.Tensor, activation: Activation, dtype: torch.dtype
    ) -> torch.Tensor:
        rows, size = gates.shape
        hidden = gates.new_empty((rows, size), dtype=dtype)
        if rows:
            _gate[rows, triton.cdiv(size, GATE_BLOCK)](
                gates, ups, hidden, gates.stride(0), ups.stride(0), size, activation, GATE_BLOCK, **OPTIONS
            )
        return hidden

    def _fused_rope(
        self,
        query: torch.Tensor,
        spec: AttentionSpec,
        norms: tuple[str | None, str | None],
        written: tuple[torch.Tensor, torch.Tensor, LayerCache] | None,
    ) -> torch.Tensor:
        out, group = query.new_empty((len(query), spec.heads, spec.head_size)), spec.heads // spec.kv_heads
        caching: tuple[object, ...] = (None,) * 8
        if written:
            key, value, cache = written
            slots, head_stride = self._inputs.columns[spec.window, False][3], cache.keys.stride(0) // spec.head_size
            caching = (key, value, key.stride(0), value.stride(0), slots, cache.keys, cache.values, head_stride)
        _rotate_and_cache[len(query), spec.kv_heads](
            *(query, query.stride(0), out, *caching, *(self._tensors[name] if name else None for name in norms)),
            *(*self._rotations_for(spec), float(self._epsilon), spec.value_norm),
            *(group, triton.next_power_of_2(group), spec.head_size, triton.next_power_of_2(spec.head_size)),
            **OPTIONS,
        )
        return out
