"""Gemma 3n's forward pass. AltUp keeps several residual streams: a layer computes on the first, and the rest follow it.

Attention may narrow the rows to those that are wanted, so whatever outlives it waits in `stream.beside`.
"""

from gemmule.families.gemma4.model import per_layer_input, start_layer_inputs
from gemmule.nn.blocks import Layer, ResidualStream, attention, gated_mlp, logits_head
from gemmule.nn.ops import DecoderOps, Rows
from gemmule.spec import MARKER_TABLE, AltUpSpec, ModelSpec

LEAST_MEAN_SQUARE = 1e-5  # of a stream that is brought to the first one's magnitude


def forward(ops: DecoderOps[Rows], spec: ModelSpec) -> Rows:
    altup = spec.altup
    assert altup
    first = ops.embed("embedding", spec.embedding_scale)
    if spec.audio and spec.audio.markers:
        first = ops.embed_from(MARKER_TABLE, spec.vocabulary_size - spec.audio.markers, first)
    stream = ResidualStream(ops, spec, first)
    start_layer_inputs(stream, first)

    streams = _projected(ops, first, [first] * (altup.streams - 1), "in")
    for layer in stream.layers:
        streams = _layer(stream, layer, altup, streams)

    total, *others = _projected(ops, streams[0], streams[1:], "out")
    for other in others:
        total = ops.add(total, other)
    stream.restart(ops.scale(total, 1 / altup.streams))
    return logits_head(stream)


def _projected(ops: DecoderOps[Rows], first: Rows, others: list[Rows], matrix: str) -> list[Rows]:
    products = (ops.linear(x, f"stream_layers.{index}.{matrix}") for index, x in enumerate(others))
    return [first, *(ops.with_magnitude(x, first, LEAST_MEAN_SQUARE) for x in products)]


def _layer(stream: ResidualStream[Rows], layer: Layer, altup: AltUpSpec, streams: list[Rows]) -> list[Rows]:
    ops = stream.ops
    stream.restart(streams[0])
    names = [f"prediction {index}" for index in range(altup.streams)]
    factors = _coefficients(stream, layer, streams[0], "predict")
    for index, name in enumerate(names):
        stream.beside[name] = ops.add_weighted(streams[index], streams, factors, index * altup.streams)

    x = ops.rms_norm(stream.beside[names[0]], layer.weight("attention_norm"))
    stream.beside["normed"] = x
    attended = attention(stream, layer, x)
    predictions = [stream.beside[name] for name in names]
    x = ops.add(predictions[0], _laurel(ops, layer, stream.beside["normed"]))
    x, normed = ops.add_norm(x, attended, layer.weight("attention_out_norm"), layer.weight("mlp_norm"), 0.5**0.5)
    x = ops.add_update(x, _mlp(stream, layer, normed, altup.cutoffs[layer.index]), layer.weight("mlp_out_norm"), 1)

    surprise = ops.add(x, ops.scale(predictions[0], -1))
    factors = _coefficients(stream, layer, x, "correct")
    first, *others = (ops.add_weighted(each, [surprise], factors, at, offset=1) for at, each in enumerate(predictions))

    gate = ops.times(first, layer.weight("correct_scale")) if altup.scales_gate else first
    update = ops.rms_norm(per_layer_input(stream, layer, gate), layer.weight("input_out_norm"))
    return [first, *(ops.add(each, update) for each in others)]


def _coefficients(stream: ResidualStream[Rows], layer: Layer, x: Rows, use: str) -> Rows:
    ops = stream.ops
    routed = ops.linear(ops.rms_norm(x, layer.weight("router_norm")), layer.weight("router"))
    modalities = ops.soft_cap(ops.scale(routed, 1 / stream.spec.hidden_size), 1.0)
    return ops.linear(modalities, layer.weight(f"{use}_coefficients"))


def _laurel(ops: DecoderOps[Rows], layer: Layer, x: Rows) -> Rows:
    """The learned augmented residual: x, and a low-rank map of it."""
    low_rank = ops.linear(ops.linear(x, layer.weight("laurel_down")), layer.weight("laurel_up"))
    return ops.add_update(x, low_rank, layer.weight("laurel_norm"), 1)


def _mlp(stream: ResidualStream[Rows], layer: Layer, x: Rows, cutoff: float | None) -> Rows:
    if cutoff is None:
        return gated_mlp(stream, layer, x)
    ops = stream.ops
    gates, ups = ops.project(x, (layer.weight("gate"), layer.weight("up")))
    hidden = ops.activate(ops.excess(gates, cutoff), layer.spec.activation, times=ups)
    return ops.linear(hidden, layer.weight("down"))
