"""The names that transformers and llama.cpp give to the weights of a plain decoder."""

from gemmule.families.weights import Stored, WeightTable

HF_LAYER = "model.layers.*."

MATRICES = WeightTable(
    {
        "embedding": ("model.embed_tokens.weight", "token_embd.weight"),
        "layers.*.query": (HF_LAYER + "self_attn.q_proj.weight", "blk.*.attn_q.weight"),
        "layers.*.key": (HF_LAYER + "self_attn.k_proj.weight", "blk.*.attn_k.weight"),
        "layers.*.value": (HF_LAYER + "self_attn.v_proj.weight", "blk.*.attn_v.weight"),
        "layers.*.attention_out": (HF_LAYER + "self_attn.o_proj.weight", "blk.*.attn_output.weight"),
        "layers.*.gate": (HF_LAYER + "mlp.gate_proj.weight", "blk.*.ffn_gate.weight"),
        "layers.*.up": (HF_LAYER + "mlp.up_proj.weight", "blk.*.ffn_up.weight"),
        "layers.*.down": (HF_LAYER + "mlp.down_proj.weight", "blk.*.ffn_down.weight"),
        "head": ("lm_head.weight", "output.weight"),
    }
)


def less_one(name: str) -> Stored:
    """An RMSNorm that multiplies by 1 + weight. llama.cpp's converter adds the one."""
    return Stored(name, shift=1.0)
