"""Gemma 4's forward pass: Gemma 3's, with experts beside the MLP, an embedding for each layer, and a gain."""

from gemmule.nn.blocks import Layer, ResidualStream, attention, gated_mlp, logits_head
from gemmule.nn.ops import DecoderOps, Rows
from gemmule.spec import LAYER_TABLE, ModelSpec


def forward(ops: DecoderOps[Rows], spec: ModelSpec) -> Rows:
    stream = ResidualStream(ops, spec)
    if spec.layer_table_rows:
        start_layer_inputs(stream, stream.rows())
    run_layers(stream)
    return logits_head(stream)


def run_layers(stream: ResidualStream[Rows]) -> None:
    ops = stream.ops
    for layer in stream.layers:
        x = stream.rms_norm(layer.weight("attention_norm"))
        stream.add(attention(stream, layer, x), norm=layer.weight("attention_out_norm"))

        x = gated_mlp(stream, layer, stream.rms_norm(layer.weight("mlp_norm")))
        if layer.spec.experts:
            x = ops.add(ops.rms_norm(x, layer.weight("dense_out_norm")), _mixture_of_experts(stream, layer))

        gain = ops.number(layer.weight("gain"))
        if layer.spec.input_size:
            stream.add(x, norm=layer.weight("mlp_out_norm"))
            update = per_layer_input(stream, layer, stream.rows())
            stream.add(update, norm=layer.weight("input_out_norm"), gain=gain)
        else:
            stream.add(x, norm=layer.weight("mlp_out_norm"), gain=gain)


def _mixture_of_experts(stream: ResidualStream[Rows], layer: Layer) -> Rows:
    ops = stream.ops
    routed = ops.scale(stream.rms_norm(layer.weight("router_norm")), stream.spec.hidden_size**-0.5)
    scores = ops.linear(routed, layer.weight("router"))
    mixed = ops.experts(stream.rms_norm(layer.weight("experts_norm")), scores, layer.index)
    return ops.rms_norm(mixed, layer.weight("experts_out_norm"))


def start_layer_inputs(stream: ResidualStream[Rows], embeddings: Rows) -> None:
    """The two halves of every layer's own embeddings, side by side."""
    ops, spec = stream.ops, stream.spec
    stream.beside["projected"] = ops.scale(ops.linear(embeddings, "layer_projection"), spec.hidden_size**-0.5)
    stream.beside["stored"] = ops.scale(ops.stored_rows(LAYER_TABLE), spec.layers[0].input_size ** 0.5)


def per_layer_input(stream: ResidualStream[Rows], layer: Layer, hidden: Rows) -> Rows:
    """The layer's own embedding of each token, gated by the hidden state."""
    ops = stream.ops
    size = layer.spec.input_size
    projected = ops.columns(stream.beside["projected"], layer.index * size, size)
    stored = ops.columns(stream.beside["stored"], layer.index * size, size)
    embedding = ops.add_update(stored, projected, "layer_projection_norm", 0.5**0.5)
    gated = ops.activate(ops.linear(hidden, layer.weight("input_gate")), layer.spec.activation, times=embedding)
    return ops.linear(gated, layer.weight("input_out"))
