"""A tiny random Gemma 3n, built by transformers."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from helpers import FIXTURE, TOKENIZER
from helpers.tiny import COMMON, randomise

SLIDING, FULL = "sliding_attention", "full_attention"
IMAGE_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
SOUND_TOKENS = {"eoa_token": "<end_of_audio>", "audio_token": "<audio_soft_token>"}
TEXT = COMMON | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "intermediate_size": [150, 70, 150, 96, 150, 150],
    "activation_sparsity_pattern": [0.95, 0.3, 0.0, 0.0, 0.8, 0.0],
    "sliding_window": 37,
    "hidden_size_per_layer_input": 12,
    "laurel_rank": 7,
}
SOUND = {"hidden_size": 44, "conf_num_hidden_layers": 2, "conf_num_attention_heads": 2}
SOUND |= {"sscp_conv_channel_size": [10, 6]}


def _randomise(model):
    for name, weight in randomise(model).state_dict().items():
        if "q_norm" in name:  # the scores have no other scale
            weight *= 0.3
        elif "modality_router" in name:  # its input is divided by the hidden size
            weight *= 0.3 * weight.shape[1]
        elif "_coefs" in name:
            weight *= 0.3
        elif "input_proj_linear" in name:  # llama.cpp's converter always rounds it so
            weight.copy_(weight.half())
    return model


@dataclass
class TinyGemma3n:
    """As in the published vocabulary, the last ids are the images' tokens and then the sounds'."""

    folder: Path
    reference: torch.nn.Module
    tokenizer: object

    @staticmethod
    def build(folder, sound=None, **changes):
        tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE)
        tokenizer.add_tokens(["<start_of_audio>", *IMAGE_TOKENS.values()], special_tokens=True)
        tokenizer.add_tokens(["<spare0>", "<spare1>", *SOUND_TOKENS.values(), "<spare2>"], special_tokens=True)
        size = len(tokenizer)
        named = IMAGE_TOKENS | SOUND_TOKENS | {"boa_token": "<start_of_audio>"}
        config = transformers.Gemma3nConfig(
            text_config=TEXT | {"vocab_size": size, "vocab_size_per_layer_input": size - 5} | changes,
            audio_config=SOUND | {"vocab_size": 3, "vocab_offset": size - 3} | (sound or {}),
            vision_config=transformers.Gemma3nVisionConfig(hidden_size=20, vocab_size=2, vocab_offset=size - 5),
            **{f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()},
        )
        from_config = transformers.AutoModel.from_config

        def without_timm(part, **options):
            return torch.nn.ModuleDict() if part is config.vision_config else from_config(part, **options)

        config._attn_implementation = "eager"
        with patch.object(transformers.AutoModel, "from_config", without_timm):
            model = transformers.Gemma3nForConditionalGeneration(config)
        _randomise(model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        shutil.copy(TOKENIZER, folder)  # the converters to GGUF read these two
        (folder / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()))
        transformers.Gemma3nAudioFeatureExtractor().save_pretrained(folder)
        return TinyGemma3n(folder, model, tokenizer)

    def ids(self, prompt):
        """With a sound written as transformers' processor writes it."""
        sound = f"\n\n<start_of_audio>{'<audio_soft_token>' * 188}<end_of_audio>\n\n"
        return self.tokenizer.encode("<bos>" + prompt.replace("<audio_soft_token>", sound), add_special_tokens=False)

    def logits(self, ids, samples=None):
        extractor = transformers.Gemma3nAudioFeatureExtractor()
        sound = {} if samples is None else extractor([samples], return_tensors="pt")
        with torch.inference_mode():
            return self.reference(input_ids=torch.tensor([ids]), **sound).logits[0].numpy()
