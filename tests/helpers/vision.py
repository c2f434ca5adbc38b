"""Tiny random vision models with their processors, all built by transformers, and pictures to show them."""

import functools
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from helpers import FIXTURE
from helpers.tiny import COMMON, GEMMA2, GEMMA3, randomise

TOWER = {"hidden_size": 60, "intermediate_size": 75, "num_hidden_layers": 2, "num_attention_heads": 5, "patch_size": 7}
GEMMA3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
# In the manner of Gemma 3's.
GEMMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role.replace('assistant', 'model') + '\\n' }}"
    "{% for part in m.content %}{{ part.text | trim if part.type == 'text' else '<start_of_image>' }}{% endfor %}"
    "<end_of_turn>{{ '\\n' }}{% endfor %}<start_of_turn>model{{ '\\n' }}"
)
CROPS = {"pan_and_scan_min_crop_size": 40, "pan_and_scan_max_num_crops": 3, "pan_and_scan_min_ratio_to_activate": 1.2}


def picture(width=90, height=60, seed=0):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8)).resize((width, height))
    ImageDraw.Draw(image).ellipse([width * 0.1, height * 0.2, width * 0.5, height * 0.7], fill="red")
    return image


def _paligemma(text_type, text):
    tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE)
    images = transformers.SiglipImageProcessorPil(size={"height": 56, "width": 56}, image_seq_length=64)
    processor = transformers.PaliGemmaProcessor(images, tokenizer)
    config = transformers.PaliGemmaConfig(
        text_config=COMMON | text | {"model_type": text_type, "vocab_size": len(tokenizer) + 7, "num_hidden_layers": 3},
        vision_config=TOWER | {"image_size": 56, "vision_use_head": text_type == "gemma"},
        projection_dim=COMMON["hidden_size"],
        image_token_index=processor.image_token_id,
    )
    return config, processor


def _gemma3():
    tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE, extra_special_tokens=GEMMA3_TOKENS)
    size = {"height": 98, "width": 98}
    images = transformers.Gemma3ImageProcessorPil(
        size=size, image_mean=[0.4, 0.5, 0.6], image_std=[0.3, 0.2, 0.25], **CROPS
    )
    config = transformers.Gemma3Config(
        text_config=COMMON | GEMMA3 | {"query_pre_attn_scalar": 40},
        vision_config=TOWER | {"image_size": 98, "vision_use_head": False},
        mm_tokens_per_image=49,  # more than the window of 45
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in GEMMA3_TOKENS.items()},
    )
    return config, transformers.Gemma3Processor(images, tokenizer, GEMMA3_TEMPLATE, image_seq_length=49)


def _smolvlm():
    tokenizer = transformers.GemmaTokenizer.from_pretrained(FIXTURE, add_bos_token=True)
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 84}, max_image_size={"longest_edge": 28})
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    config = transformers.Idefics3Config(
        text_config=COMMON | {"model_type": "llama", "num_hidden_layers": 2},
        vision_config=TOWER | {"image_size": 28},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return config, processor


BUILDERS = {
    "paligemma": lambda: _paligemma("gemma", {}),
    "paligemma2": lambda: _paligemma("gemma2", GEMMA2),
    "gemma3": _gemma3,
    "smolvlm": _smolvlm,
}


@dataclass
class TinyVision:
    name: str
    folder: Path
    reference: torch.nn.Module
    processor: object

    @staticmethod
    def build(name, folder):
        config, processor = BUILDERS[name]()
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
        randomise(model).save_pretrained(folder)
        processor.save_pretrained(folder)
        return TinyVision(name, folder, model, processor)

    def fresh_reference(self):
        loader = transformers.AutoModelForImageTextToText
        return loader.from_pretrained(self.folder, dtype=torch.float32, attn_implementation="eager")

    def prompt(self, text, image_count):
        """A raw prompt with a marker for each image."""
        return ("<start_of_image>" if self.name == "gemma3" else "<image>") * image_count + text

    def inputs(self, prompt, images, **options):
        prompt = "<bos>" + prompt if self.name == "gemma3" else prompt
        special = self.name == "smolvlm"
        inputs = self.processor(
            text=[prompt], images=[images], return_tensors="pt", add_special_tokens=special, **options
        )
        return {name: inputs[name] for name in ("input_ids", "pixel_values", "token_type_ids") if name in inputs}

    def logits(self, inputs, answer=(), model=None):
        """With an answer after the prompt, which is causal."""
        inputs, answer = dict(inputs), torch.tensor([answer], dtype=torch.long)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], 1)
        if "token_type_ids" in inputs:
            causal = torch.full_like(answer, int(self.name != "gemma3"))
            inputs["token_type_ids"] = torch.cat([inputs["token_type_ids"], causal], 1)
        with torch.inference_mode():
            return (model or self.reference)(**inputs).logits[0].numpy()


@functools.cache
def _photo():
    picture().resize((4000, 3000), Image.BILINEAR).save(file := io.BytesIO(), "JPEG", quality=30)
    return file.getvalue()


def photo(number, padding=0):
    """A JPEG of 12 megapixels. Its number lies past the end marker, and makes it another file."""
    return _photo() + str(number).encode() + bytes(padding)
