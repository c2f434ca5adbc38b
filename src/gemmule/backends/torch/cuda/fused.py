"""The ops between a layer's matmuls, each as one kernel. Even in a graph, a kernel costs microseconds to start."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from gemmule.backends.torch.decoder_ops import TorchDecoderOps
from gemmule.spec import Activation

GATE_BLOCK = 1024


@triton.jit
def _normalised(x: tl.tensor, size: tl.constexpr, epsilon: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / size + epsilon)


@triton.jit
def _add_norm(
    residuals: tl.tensor,
    updates: tl.tensor,
    update_norm: tl.tensor,
    next_norm: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    column = tl.arange(0, width)
    at, is_inside = tl.program_id(0).to(tl.int64) * size + column, column < size
    update = tl.load(updates + at, is_inside, 0.0)
    if update_norm is not None:
        update = _normalised(update, size, epsilon) * tl.load(update_norm + column, is_inside, 0.0)
    total = (tl.load(residuals + at, is_inside, 0.0) + update) * gain
    tl.store(totals + at, total, is_inside)
    tl.store(out + at, _normalised(total, size, epsilon) * tl.load(next_norm + column, is_inside, 0.0), is_inside)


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
    if activation == "silu":
        share = tl.sigmoid(x)
    elif activation == "gelu":
        share = 0.5 + 0.5 * libdevice.erf(x * 0.7071067811865476)
    else:
        share = 0.5 + 0.5 * libdevice.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))
    up = tl.load(ups + row * up_stride + column, column < size, 0.0)
    tl.store(out + row * size + column, x * share * up, column < size)


@triton.jit
def _rotated(
    head: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    own = tl.arange(0, width)
    partner, is_inside = (own + size // 2) % size, own < size
    x, other = tl.load(head + own, is_inside, 0.0), tl.load(head + partner, is_inside, 0.0)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x) / size + epsilon)
        x, other = x * scale * tl.load(norm + own, is_inside, 0.0), other * scale * tl.load(norm + partner)
    return x * tl.load(cos + own, is_inside, 0.0) + other * tl.load(sin + own, is_inside, 0.0)


@triton.jit(do_not_specialize=["head_stride"], do_not_specialize_on_alignment=["slots"])
def _rotate_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    head_stride: tl.tensor,
    epsilon: tl.tensor,
    value_norm: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """A program for each query head of a row, and after those for each K/V head."""
    row, head, dimension = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, width)
    turn_cos, turn_sin, is_inside = cos + row * size, sin + row * size, dimension < size
    if head < heads:
        query = _rotated(
            queries + row * query_stride + head * size, query_norm, turn_cos, turn_sin, epsilon, size, width
        )
        tl.store(out + (row * heads + head) * size + dimension, query, is_inside)
    else:
        start, at = (head - heads) * size, ((head - heads) * head_stride + tl.load(slots + row)) * size + dimension
        key = _rotated(keys + row * key_stride + start, key_norm, turn_cos, turn_sin, epsilon, size, width)
        tl.store(key_pages + at, key, is_inside)
        value = tl.load(values + row * value_stride + start + dimension, is_inside, 0.0)
        if value_norm:
            value = _normalised(value, size, epsilon)
        tl.store(value_pages + at, tl.where(tl.abs(value) < 3e38, value, 0.0), is_inside)


class FusedDecoderOps(TorchDecoderOps):
    """What only a matmul reads is stored in the matrices' type at once."""

    def add_norm(
        self, residual: torch.Tensor, update: torch.Tensor, update_norm: str | None, next_norm: str, gain: float = 1.0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        total, out = residual.new_empty(residual.shape), residual.new_empty(residual.shape, dtype=self._place.dtype)
        norms, size = (update_norm and self._tensors[update_norm], self._tensors[next_norm]), residual.shape[1]
        rows, sizes = (residual.contiguous(), update.contiguous()), (size, triton.next_power_of_2(size))
        _add_norm[(len(out),)](*rows, *norms, total, out, float(gain), self._epsilon, *sizes, num_warps=8)
        return total, out

    def gated_mlp(self, x: torch.Tensor, gate: str, up: str, down: str, activation: Activation) -> torch.Tensor:
        gates, ups = self.project(x, (gate, up))
        hidden, (rows, size) = gates.new_empty(gates.shape, dtype=self._place.dtype), gates.shape
        strides = (gates.stride(0), ups.stride(0))
        _gate[rows, triton.cdiv(size, GATE_BLOCK)](gates, ups, hidden, *strides, size, activation, GATE_BLOCK)
        return self.linear(hidden, down)

    def _rotate_and_cache(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layer: int, norms: tuple[str, str] | None
    ) -> torch.Tensor:
        spec, cache = self._spec.layers[layer].attention, self._decoder.caches[layer]
        out = query.new_empty((len(query), spec.heads, spec.head_size), dtype=self._place.dtype)
        _rotate_and_cache[len(query), spec.heads + spec.kv_heads](
            *(query, key, value, query.stride(0), key.stride(0), value.stride(0)),
            *((self._tensors[name] for name in norms) if norms else (None, None)),
            *(*self._turns_for(spec), self._inputs.columns[spec.window, False][3], out, cache.keys, cache.values),
            *(cache.keys.stride(0) // spec.head_size, self._epsilon, spec.value_norm, spec.heads),
            *(spec.head_size, triton.next_power_of_2(spec.head_size)),
        )
        return out
