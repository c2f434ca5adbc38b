"""Tiny random models of each variant of Gemma 4, built by transformers."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from helpers import FIXTURE
from helpers.tiny import COMMON, randomise

NAMED_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
SOUND_TOKENS = {
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
    "video_token": "<|video|>",
}
MARKS = ['<|"|>', "<|think|>"]
MARKS += [
    mark for name in ("turn", "channel", "tool", "tool_call", "tool_response") for mark in (f"<|{name}>", f"<{name}|>")
]
SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = COMMON | {"sliding_window": 37, "global_head_dim": 56, "final_logit_softcapping": 5.0}
TEXT |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
TOWER = {"hidden_size": 60, "intermediate_size": 75, "num_hidden_layers": 2, "head_dim": 12, "patch_size": 2}
TOWER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "position_embedding_size": 300}
VARIANTS = {
    "e2b": (
        {"num_hidden_layers": 7, "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL]}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 12},
        TOWER | {"use_clipped_linears": True},
    ),
    "experts": (
        {**LARGE, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45},
        TOWER | {"standardize": True},
    ),
    "unified": (LARGE, {"patch_size": 2, "mm_embed_dim": 50, "output_proj_dims": 50, "mm_posemb_size": 100}),
}
CONFORMER = {"hidden_size": 44, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 38}
CONFORMER |= {"subsampling_conv_channels": [128, 6]}


def _randomise(model):
    generator = torch.Generator().manual_seed(1)
    for name, weight in randomise(model).state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if "q_norm" in name:  # the scores have no other scale
            weight *= 0.3
        elif weight.ndim == 3 and "audio" not in name:
            weight.copy_(noise * (1.5 * weight.shape[-1] ** -0.5 if "experts" in name else 0.5))
        elif name.endswith(("_scalar", "scale", "std_bias")):
            weight.copy_(1 + 0.2 * noise)
        elif name.endswith(("_min", "_max")) and "o_proj.input" not in name:  # those stay infinite
            weight.copy_((2 + 0.2 * noise) * (1 if name.endswith("_max") else -1))
        elif name.endswith("router.proj.weight"):
            weight *= weight.shape[-1] ** 0.5
    return model


@dataclass
class TinyGemma4:
    name: str
    folder: Path
    reference: torch.nn.Module
    tokenizer: object

    @staticmethod
    def build(name, folder, sound=None, **changes):
        """`sound` is True, or changes to the audio config. Such a model has the tokens for sound and video."""
        named = NAMED_TOKENS | (SOUND_TOKENS if sound else {})
        audio = ({} if name == "unified" else CONFORMER) | ({} if sound in (None, True) else sound)
        tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE, extra_special_tokens=named)
        tokenizer.add_tokens(MARKS, special_tokens=True)
        (text, tower), size = VARIANTS[name], len(tokenizer)
        sizes = {"vocab_size": size} | ({} if name == "unified" else {"vocab_size_per_layer_input": size})
        config = transformers.AutoConfig.for_model(
            "gemma4_unified" if name == "unified" else "gemma4",
            text_config=TEXT | text | sizes | changes,
            vision_config=dict(tower),
            audio_config=audio if sound else None,
            **{f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()},
        )
        model = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        _randomise(model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70).save_pretrained(folder)
        return TinyGemma4(name, folder, model, tokenizer)

    def inputs(self, prompt, images, budget=70):
        """The unified model's own processor needs torchvision, and gives what this one does for its larger patches."""
        patches = {"patch_size": 6, "pooling_kernel_size": 1} if self.name == "unified" else {"patch_size": 2}
        pixels = transformers.Gemma4ImageProcessorPil(max_soft_tokens=budget, **patches)(images, return_tensors="pt")
        first, *rest = prompt.split("<|image|>")
        for count, after in zip(pixels.pop("num_soft_tokens_per_image"), rest, strict=True):
            first += f"<|image>{'<|image|>' * int(count)}<image|>{after}"
        return self.tokenizer.encode("<bos>" + first, add_special_tokens=False), dict(pixels)

    def sound_inputs(self, samples):
        """What transformers' model takes for one sound, and the number of its slots."""
        is_direct = self.name == "unified"
        extractor = getattr(transformers, f"Gemma4{'Unified' * is_direct}AudioFeatureExtractor")()
        inputs = dict(extractor([samples], return_tensors="pt"))
        return inputs, int(inputs["input_features_mask"][0, :: 1 if is_direct else 4].sum())

    def sound_rows(self, samples, model=None):
        inputs, count = self.sound_inputs(samples)
        with torch.inference_mode():
            return (model or self.reference).model.get_audio_features(**inputs).pooler_output[0, :count].numpy()

    def logits(self, ids, pixels=None, model=None):
        """With the masks of `generate`: the unified model's `forward` alone lets global layers see ahead too."""
        model, ids = model or self.reference, torch.tensor([ids])
        slots = ((ids == model.config.image_token_id) | (ids == model.config.video_token_id)).long()
        with torch.inference_mode():
            masks = model.create_masks_for_generate(model.config, torch.zeros(*ids.shape, 1), None, None, None, slots)
            return model(input_ids=ids, attention_mask=masks, **pixels or {}).logits[0].numpy()
