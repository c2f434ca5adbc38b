"""Folders that transformers saves with bitsandbytes, against that library's decoding."""

import numpy as np
import pytest
import torch
import transformers
from helpers.adapters import adapt
from helpers.packed import (
    PROMPT,
    assert_fast_precision_is_near,
    assert_memory_is_near_the_files,
    assert_runs_as,
    decoded,
    wide_gemma3,
)
from helpers.tiny import reference_logits

import gemmule
from gemmule.formats.hf.names import usual_spelling

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return wide_gemma3(tmp_path_factory.mktemp("source")).folder


def saved(source, folder, loader=transformers.AutoModelForCausalLM, **options):
    """The float model that the folder stands for, and the matrices of it that are packed."""
    load = {"dtype": torch.float32, "attn_implementation": "eager"}
    packed = loader.from_pretrained(source, quantization_config=transformers.BitsAndBytesConfig(**options), **load)
    packed.save_pretrained(folder)
    plain = loader.from_pretrained(source, **load)
    matrices = {}
    for name, module in packed.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            weight = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        plain.get_submodule(name).weight.data = weight
        matrices[usual_spelling(f"{name}.weight")] = weight.numpy()
    assert matrices
    return plain, matrices


@pytest.mark.parametrize(
    "options",
    [
        NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},  # a mix, as Unsloth publishes them
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_values_logits_and_memory(source, tmp_path, options):
    plain, matrices = saved(source, tmp_path, **options)
    ours = decoded(tmp_path)
    for name, expected in matrices.items():
        # In int8, the library divides by 127 after multiplying.
        np.testing.assert_allclose(ours[name].values(), expected, rtol=3e-7 * ("load_in_8bit" in options), atol=0)
    assert_memory_is_near_the_files(tmp_path)
    assert_runs_as(tmp_path, reference_logits(plain, PROMPT))
    assert_fast_precision_is_near(tmp_path, reference_logits(plain, PROMPT))


def test_blocks_that_run_across_rows(vision, tmp_path):
    tiny = vision("gemma3")
    _, matrices = saved(tiny.folder, tmp_path, transformers.AutoModelForImageTextToText, **NF4)
    tiny.processor.save_pretrained(tmp_path)
    ours = decoded(tmp_path)
    assert all(np.array_equal(ours[name].values(), expected) for name, expected in matrices.items())


def test_rows_that_end_inside_a_block_stay_packed(tmp_path):
    """As the 4,304 columns of SigLIP's second MLP matrix do."""
    folder = tmp_path / "packed"
    plain, matrices = saved(wide_gemma3(tmp_path / "source", intermediate_size=272).folder, folder, **NF4)
    ours, expected = decoded(folder), reference_logits(plain, PROMPT)
    assert all(ours[name].byte_count < 0.8 * values.size for name, values in matrices.items())
    gemmule.load(folder, weights_cache=tmp_path / "cache").close()
    assert_fast_precision_is_near(tmp_path / "cache", expected)
    gemmule.convert(folder, tmp_path / "plain")
    for tensors in (ours, decoded(tmp_path / "plain")):
        assert all(np.array_equal(tensors[name].values(), values) for name, values in matrices.items())


def test_a_stored_state_that_contradicts_the_sizes(source, tmp_path):
    saved(source, tmp_path, **NF4)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'"shape": [256, 128]', b'"shape": [128, 256]'))
    with pytest.raises(gemmule.UnsupportedError, match=r"shape \[128, 256\] in blocks of 64, not \[256, 128\]"):
        gemmule.load(tmp_path)


def test_an_adapter_finds_its_packed_base(source, tmp_path):
    plain, _ = saved(source, tmp_path / "base", **NF4)
    plain.name_or_path = str(tmp_path / "base")
    adapted = adapt(plain, tmp_path / "adapter", target_modules="all-linear")
    assert_runs_as(tmp_path / "adapter", reference_logits(adapted, PROMPT))
