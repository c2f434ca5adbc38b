"""Packed folders, written by their producers' own programs, with what those decode from them."""

import json

import numpy as np
import transformers

import gemmule
from gemmule.checkpoints.opening import open_checkpoint
from helpers import FIXTURE, mean_kl, random_ids
from helpers.tiny import Tiny

PROMPT = random_ids(20)
# Rows of whole groups, and settings that MLX's models take from the config too.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
GEMMA3 = WIDE | {
    "num_hidden_layers": 2,
    "query_pre_attn_scalar": 32,
    "layer_types": ["sliding_attention", "full_attention"],
}


def wide_gemma3(folder, **changes):
    rope = {"full_attention": {"rope_theta": 1e6}, "sliding_attention": {"rope_theta": 1e4}}
    tiny = Tiny.build("gemma3", folder, **GEMMA3 | changes, rope_parameters=rope)
    add_keys(folder, sliding_window_pattern=2)
    transformers.GemmaTokenizer.from_pretrained(FIXTURE).save_pretrained(folder)
    return tiny


def add_keys(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def decoded(folder):
    """Each weight as gemmule reads it, by its name in a folder."""
    checkpoint = open_checkpoint(folder)
    assert checkpoint.vision_fault is None
    names = checkpoint.spec.weight_shapes()
    return {checkpoint.family.weights.stored(name, "hf").name: checkpoint.tensors[name] for name in names}


def assert_runs_as(folder, expected, device="cpu", **options):
    with gemmule.load(folder, precision="float32", device=device, **options) as model:
        np.testing.assert_allclose(model.logits(PROMPT), expected, rtol=0, atol=1e-3)


def assert_fast_precision_is_near(folder, expected):
    with gemmule.load(folder) as model:
        assert mean_kl(expected, model.logits(PROMPT)) < 0.003


def assert_memory_is_near_the_files(folder):
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    assert gemmule.inspect(folder).weight_bytes < 1.1 * size
