"""Our GGUF files in llama.cpp, whose programs lie beside the one that GEMMULE_TEST_LLAMA_COMPLETION names."""

import os

import pytest
from helpers import DATA
from helpers.llama_programs import llama_cpp_continuation

import gemmule

PROGRAM, GEMMA = os.environ.get("GEMMULE_TEST_LLAMA_COMPLETION"), os.environ.get("GEMMULE_TEST_GEMMA")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="GEMMULE_TEST_LLAMA_COMPLETION is not set")
SMOLLM, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three primary colours are"


def their_text(path):
    return llama_cpp_continuation(path, PROMPT, 16).decode(errors="replace")


def assert_same_greedy_text(path):
    model = gemmule.load(path, precision="float32")  # so that a near tie does not depend on the target
    tokens = model.generate(PROMPT, max_tokens=16, temperature=0).tokens
    assert llama_cpp_continuation(path, PROMPT, 16) == b"".join(map(model.token_bytes, tokens)) != b""


@pytest.mark.parametrize("quantize", ["f32", "bf16"])
def test_smollm(tmp_path, quantize):
    gemmule.convert(SMOLLM, tmp_path / "m.gguf", quantize=quantize)
    assert_same_greedy_text(tmp_path / "m.gguf")


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0"])
def test_quantized_smollm_differs_only_at_near_ties(tmp_path, quantize):
    """Each engine rounds the inputs of a quantized matrix in its own way."""
    gemmule.convert(SMOLLM, path := tmp_path / "m.gguf", quantize=quantize)
    model = gemmule.load(path, precision="float32")
    ids, start = model.tokenize(PROMPT + their_text(path)), len(model.tokenize(PROMPT))
    shortfalls = [
        row.max() - row[token] for row, token in zip(model.logits(ids)[start - 1 : -1], ids[start:], strict=True)
    ]
    assert len(shortfalls) == 16 and max(shortfalls) < 0.25 and shortfalls.count(0) >= 14


@pytest.mark.parametrize("name", ["gemma1/hf", "gemma2/sfp.sbs"])
def test_tiny_gemmas(tmp_path, name):
    gemmule.convert(DATA / "sbs" / f"tiny-{name}", tmp_path / "m.gguf", quantize="f32")
    assert_same_greedy_text(tmp_path / "m.gguf")


def test_a_tiny_gemma3_by_way_of_sbs(tiny, tmp_path):
    """With every sixth layer global, as published: build 9222 ignores a Gemma 3's list of sliding layers."""
    gemmule.convert(tiny("gemma3-plain").folder, tmp_path / "m.sbs", quantize="sfp")
    gemmule.convert(tmp_path / "m.sbs", tmp_path / "m.gguf", quantize="f32")
    assert_same_greedy_text(tmp_path / "m.gguf")


@pytest.mark.skipif(not GEMMA, reason="GEMMULE_TEST_GEMMA is not set")
def test_the_real_gemma_by_way_of_sbs_and_a_folder(tmp_path):
    gemmule.convert(GEMMA, tmp_path / "m.sbs", quantize="bf16")
    gemmule.convert(tmp_path / "m.sbs", tmp_path / "folder")
    gemmule.convert(tmp_path / "folder", tmp_path / "m.gguf")
    assert_same_greedy_text(tmp_path / "m.gguf")
    assert gemmule.verify(tmp_path / "folder", max_tokens=2)


def test_a_calibrated_mix_starts_alike(tiny, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("the keeper wrote down the weather three times a day " * 20)
    gemmule.convert(tiny("gemma2-wide").folder, tmp_path / "m.gguf", quantize="q4_k_m", calibration=text)
    model = gemmule.load(tmp_path / "m.gguf", precision="float32")
    start = model.generate(PROMPT, max_tokens=4, temperature=0).text
    assert start and their_text(tmp_path / "m.gguf").startswith(start)
