"""The one decoder. Everything that tells one family from another is in the spec."""

from gemmule.core.spec import LAYER_TABLE, ModelSpec
from gemmule.nn.ops import DecoderOps, Rows


def decode(ops: DecoderOps[Rows], spec: ModelSpec) -> Rows:
    """From the step's tokens to the logits that are wanted."""
    residual = ops.embed("embedding", spec.embedding_scale)
    x = ops.rms_norm(residual, "layers.0.attention_norm")
    inputs = [ops.linear(residual, "layer_projection"), ops.stored_rows(LAYER_TABLE)] if spec.layer_table_rows else []
    last_to_cache = max(index for index, layer in enumerate(spec.layers) if layer.attention.reads_layer is None)

    for index, layer in enumerate(spec.layers):
        at = f"layers.{index}."
        x = _attention(ops, spec, index, x)
        if index == last_to_cache:  # the other rows have no reader left
            residual, x, *inputs = map(ops.wanted_rows, (residual, x, *inputs))
        x = ops.linear(x, at + "attention_out")
        out_norm = at + "attention_out_norm" if layer.output_norms else None
        residual, x = ops.add_norm(residual, x, out_norm, at + "mlp_norm")

        x = ops.gated_mlp(x, at + "gate", at + "up", at + "down", layer.activation)
        if layer.experts:
            x = ops.add(ops.rms_norm(x, at + "dense_out_norm"), _experts(ops, spec, index, residual))
        out_norm = at + "mlp_out_norm" if layer.output_norms else None

        if layer.input_size:
            residual, own = ops.add(residual, ops.rms_norm(x, out_norm)), _layer_input(ops, spec, index, *inputs)
            x = ops.activate(ops.linear(residual, at + "input_gate"), layer.activation, times=own)
            x, out_norm = ops.linear(x, at + "input_out"), at + "input_out_norm"
        next_norm = f"layers.{index + 1}.attention_norm" if index + 1 < len(spec.layers) else "final_norm"
        residual, x = ops.add_norm(residual, x, out_norm, next_norm, ops.number(at + "gain") if layer.gain else 1.0)

    logits = ops.linear(x, "embedding" if spec.tied_head else "head")
    return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits


def _attention(ops: DecoderOps[Rows], spec: ModelSpec, index: int, x: Rows) -> Rows:
    attention, at = spec.layers[index].attention, f"layers.{index}."
    if attention.reads_layer is not None:
        return ops.shared_attention(ops.linear(x, at + "query"), index, at + "query_norm")
    if attention.key_as_value:
        query, key = ops.project(x, (at + "query", at + "key"))
        value = key
    else:
        query, key, value = ops.project(x, (at + "query", at + "key", at + "value"))
    return ops.attention(query, key, value, index, (at + "query_norm", at + "key_norm") if attention.qk_norm else None)


def _experts(ops: DecoderOps[Rows], spec: ModelSpec, index: int, residual: Rows) -> Rows:
    at = f"layers.{index}."
    scores = ops.linear(ops.scale(ops.rms_norm(residual, at + "router_norm"), spec.hidden_size**-0.5), at + "router")
    return ops.rms_norm(
        ops.experts(ops.rms_norm(residual, at + "experts_norm"), scores, index), at + "experts_out_norm"
    )


def _layer_input(ops: DecoderOps[Rows], spec: ModelSpec, index: int, projected: Rows, stored: Rows) -> Rows:
    """A layer's own embedding of each token: from its part of the second table, and of the input's projection."""
    size = spec.layers[index].input_size
    projected, stored = (ops.columns(rows, index * size, size) for rows in (projected, stored))
    projected = ops.rms_norm(ops.scale(projected, spec.hidden_size**-0.5), "layer_projection_norm")
    return ops.scale(ops.add(projected, ops.scale(stored, size**0.5)), 0.5**0.5)
