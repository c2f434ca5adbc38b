"""Logits against transformers."""

import numpy as np
import pytest
import torch
from helpers import DATA, copy_of, log_softmax, mean_kl, random_ids
from helpers.engines import load_with
from helpers.targets import COMPILERS
from helpers.tiny import Tiny

import gemmule

FAMILIES = ["gemma", "gemma2", "gemma2-odd", "gemma3", "vaultgemma", "llama", "llama3"]


def assert_prefill_and_decode_match(model, reference, prompt):
    completion = model.generate(prompt, max_tokens=50, temperature=1, seed=0, ignore_eos=True, logprobs=523)
    expected = reference.logits(prompt + completion.tokens)
    np.testing.assert_allclose(model.logits(prompt), expected[: len(prompt)], rtol=0, atol=1e-3)
    decoded = [[step.top[token] for token in range(523)] for step in completion.logprobs]
    np.testing.assert_allclose(decoded, log_softmax(expected[len(prompt) - 1 : -1]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_prefill_and_decode_match_transformers(tiny, name, device):
    with gemmule.load(tiny(name).folder, precision="float32", device=device) as model:
        assert_prefill_and_decode_match(model, tiny(name), random_ids(371))


@pytest.mark.parametrize("compiler", COMPILERS.values(), ids=COMPILERS)
@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_every_target_matches_transformers(tiny, name, compiler):
    prompt = random_ids(150)
    with load_with(tiny(name).folder, compiler=compiler, precision="float32") as model:
        assert_prefill_and_decode_match(model, tiny(name), prompt)
    with load_with(tiny(name).folder, compiler=compiler) as model:
        assert mean_kl(tiny(name).logits(prompt), model.logits(prompt)) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_match_transformers(tmp_path, seed, device):
    rng = np.random.default_rng(seed)
    kv_heads, group = int(rng.integers(1, 4)), int(rng.choice([1, 2, 5, 16]))
    reference = Tiny.build(
        str(rng.choice(["gemma2", "gemma3"])),
        tmp_path,
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * group,
        hidden_size=kv_heads * group * int(rng.integers(4, 12)),
        head_dim=2 * int(rng.integers(1, 70)),
        intermediate_size=int(rng.integers(1, 300)),
        sliding_window=int(rng.choice([2, 31, 32, 33, 128, 129])),
    )
    with gemmule.load(tmp_path, precision="float32", device=device) as model:
        assert_prefill_and_decode_match(model, reference, random_ids(int(rng.integers(200, 300)), seed))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 38}),
        ("gemma2", {"query_pre_attn_scalar": 40}),
        ("gemma3", {"rope_parameters": ...}),
        ("llama3", {"rope_parameters": {"rope_theta": 5e4}}),
    ],
    ids=str,
)
def test_the_tiny_models_would_notice_each_fault(tiny, tmp_path, name, change):
    prompt = random_ids(100)
    with gemmule.load(copy_of(tiny(name).folder, tmp_path, **change), precision="float32") as model:
        assert np.abs(model.logits(prompt) - tiny(name).logits(prompt)).max() > 0.05


@pytest.mark.parametrize("path", ["gemma1/sfp-2024", "gemma2/bf16", "gemma3/sfp"])
def test_recorded_logits(path):
    file = DATA / "sbs" / f"tiny-{path}.expected.npz"
    expected = np.load(file)
    with gemmule.load(file.parent / "hf", precision="float32") as model:
        logits = model.logits([*expected["prompt"], *expected["greedy"][:-1]])
    np.testing.assert_allclose(logits, expected["hf_logits"], rtol=0, atol=1e-3)
    if "bf16" in path:  # gemma.cpp ran the very same weights, with bfloat16 activations
        np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=0.18)


def test_embeddings_enter_as_they_are(tiny, device):
    reference, prompt = tiny("gemma3"), random_ids(300)
    with torch.inference_mode():
        embeddings = reference.reference.get_input_embeddings()(torch.tensor(prompt)).numpy()
    with gemmule.load(reference.folder, precision="float32", device=device) as model:
        np.testing.assert_allclose(model.logits(embeddings), reference.logits(prompt), rtol=0, atol=1e-3)
        options = {"max_tokens": 5, "temperature": 0}
        assert model.generate(embeddings, **options).tokens == model.generate(prompt, **options).tokens
        embeddings[40] += 1
        assert model.generate(embeddings, **options).cached_tokens == 32


def test_activations_far_beyond_float16_stay_right(tmp_path):
    reference, prompt = Tiny.build("gemma3", tmp_path), random_ids(60)
    with torch.no_grad():
        reference.reference.model.layers[1].post_feedforward_layernorm.weight[:5] = 1e6
    reference.reference.save_pretrained(tmp_path)
    with gemmule.load(tmp_path) as model:
        assert mean_kl(reference.logits(prompt), model.logits(prompt)) < 1e-4
