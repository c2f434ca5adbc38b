"""Random models of each family, built by transformers. Their sizes are no multiple of any tile."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from helpers import TOKENIZER

torch.set_num_threads(1)

COMMON = {
    "vocab_size": 523,
    "hidden_size": 84,
    "intermediate_size": 150,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 40,
    "max_position_embeddings": 1024,
    "bos_token_id": 2,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
GEMMA2 = {
    "query_pre_attn_scalar": 17,
    "sliding_window": 37,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 5.0,
}
GEMMA3 = {
    "num_hidden_layers": 7,
    "query_pre_attn_scalar": 23,
    "sliding_window": 45,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "gemma": ("gemma", {"num_hidden_layers": 2, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", {"num_hidden_layers": 3, **GEMMA2}),
    "gemma2-odd": (
        "gemma2",
        {
            **GEMMA2,
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
            "hidden_activation": "gelu",
            "tie_word_embeddings": False,
        },
    ),
    "gemma3": ("gemma3_text", GEMMA3),
    "vaultgemma": ("vaultgemma", {"num_hidden_layers": 3, **GEMMA2}),
    "llama": ("llama", {"num_hidden_layers": 2, "head_dim": 14, "num_key_value_heads": 6, "rms_norm_eps": 1e-2}),
    "llama3": (
        "llama",
        {"num_hidden_layers": 2, "rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    # Wide enough for every block format, and with the query scale that GGUF implies.
    "gemma2-wide": (
        "gemma2",
        {**GEMMA2, "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
        | {"head_dim": 64, "query_pre_attn_scalar": 64},
    ),
    "gemma3-plain": ("gemma3_text", {**GEMMA3, "query_pre_attn_scalar": 40}),
}


def randomise(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 0.4 if weight.ndim == 1 else 1.5 * weight[0].numel() ** -0.5
            centre = 1.0 if "norm" in name and name.endswith("weight") and bool((weight == 1).all()) else 0.0
            weight.copy_(centre + spread * torch.randn(weight.shape, generator=generator))
    return model.eval()


@dataclass
class Tiny:
    folder: Path
    reference: torch.nn.Module

    @staticmethod
    def build(name, folder, **changes):
        model_type, options = CONFIGS[name]
        config = transformers.AutoConfig.for_model(model_type, **COMMON | options | changes)
        reference = randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        reference.save_pretrained(folder)
        shutil.copy(TOKENIZER, folder)
        return Tiny(folder, reference)

    def logits(self, ids):
        return reference_logits(self.reference, ids)


def reference_logits(model, ids):
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].numpy()


def load_reference(folder, **options):
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager", **options
    )
