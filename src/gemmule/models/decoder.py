"""The one decoder. Everything that tells one family from another is in the spec."""

from gemmule.models.ops import DecoderOps, Rows
from gemmule.spec import ModelSpec


def decode(ops: DecoderOps[Rows], spec: ModelSpec) -> Rows:
    """From the step's tokens to the logits that are wanted."""
    residual = ops.embed("embedding", spec.embedding_scale)
    x = ops.rms_norm(residual, "layers.0.attention_norm")

    for index, layer in enumerate(spec.layers):
        at, last = f"layers.{index}.", index == len(spec.layers) - 1

        query, key, value = ops.project(x, (at + "query", at + "key", at + "value"))
        head_norms = (at + "query_norm", at + "key_norm") if layer.attention.qk_norm else None
        x = ops.attention(query, key, value, index, head_norms)
        if last:  # the cache is complete, so the other rows have no reader left
            residual, x = ops.wanted_rows(residual), ops.wanted_rows(x)
        x = ops.linear(x, at + "attention_out")
        out_norm = at + "attention_out_norm" if layer.output_norms else None
        residual, x = ops.add_norm(residual, x, out_norm, at + "mlp_norm")

        x = ops.gated_mlp(x, at + "gate", at + "up", at + "down", layer.activation)
        out_norm = at + "mlp_out_norm" if layer.output_norms else None
        residual, x = ops.add_norm(
            residual, x, out_norm, "final_norm" if last else f"layers.{index + 1}.attention_norm"
        )

    logits = ops.linear(x, "embedding" if spec.tied_head else "head")
    return ops.soft_cap(logits, spec.logit_cap) if spec.logit_cap else logits
