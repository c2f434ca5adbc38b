"""Tiny random EmbeddingGemmas, built by sentence-transformers and transformers."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from helpers import DATA, FIXTURE, TOKENIZER
from helpers.gemma4 import CONFORMER, FULL, NAMED_TOKENS, SLIDING, SOUND_TOKENS, TOWER, _randomise
from helpers.tiny import COMMON, GEMMA3, randomise

PROSE = (DATA / "prose.txt").read_text()
TEXTS = ["", "a", "Where is the station?", PROSE[:90], PROSE[100:420]]  # the last is several windows long
PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
CONTEXT = 700  # more than a step


@dataclass
class TinyEmbedder:
    folder: Path
    reference: object
    tokenizer: object = None

    def vector(self, text, **media):
        """Of the second generation, whose processor sentence-transformers loads only with torchvision."""
        ids = torch.tensor([self.tokenizer.encode(f"<bos>{text}<eos>", add_special_tokens=False)])
        with torch.inference_mode():
            mean = self.reference(input_ids=ids, **media).last_hidden_state[0].mean(0).numpy()
        return mean / np.linalg.norm(mean)


def first(folder, pooling=None, dense=None):
    """As published, unless the arguments of the pooling or of the dense layers are given."""
    config = transformers.Gemma3TextConfig(
        **COMMON | GEMMA3 | {"use_bidirectional_attention": True, "sliding_window": 40, "rope_scaling": None}
    )
    config.max_position_embeddings = CONTEXT
    config.query_pre_attn_scalar = config.head_dim
    randomise(transformers.Gemma3TextModel(config)).save_pretrained(folder)
    transformers.GemmaTokenizer.from_pretrained(FIXTURE, add_bos_token=True, add_eos_token=True).save_pretrained(folder)
    width = config.hidden_size
    dense = {"bias": False, "activation_function": torch.nn.Identity()} if dense is None else dense
    torch.manual_seed(0)
    chain = [
        modules.Transformer(str(folder), max_seq_length=CONTEXT),
        modules.Pooling(width, **pooling or {}),
        modules.Dense(width, 4 * width, **dense),
        modules.Dense(4 * width, width, **dense),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=chain, prompts=PROMPTS, device="cpu").save(str(folder), create_model_card=False)
    shutil.copy(TOKENIZER, folder)
    return TinyEmbedder(folder, SentenceTransformer(str(folder), device="cpu"))


def second(folder):
    named = NAMED_TOKENS | SOUND_TOKENS
    tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE, extra_special_tokens=named)
    text = COMMON | {"vocab_size": len(tokenizer), "sliding_window": 19, "global_head_dim": 56, "embedding_dim": 48}
    text |= {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 12}
    config = transformers.AutoConfig.for_model(
        "embedding_gemma2",
        text_config=text | {"max_position_embeddings": CONTEXT},
        vision_config=TOWER | {"model_type": "gemma4_vision"},
        audio_config=CONFORMER | {"model_type": "gemma4_audio"},
        **{f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in named.items()},
    )
    model = _randomise(transformers.AutoModel.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70).save_pretrained(folder)
    return TinyEmbedder(folder, model, tokenizer)


BUILDERS = {1: first, 2: second}
