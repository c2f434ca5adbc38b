"""VaultGemma against transformers."""

import numpy as np
import pytest
from helpers import random_ids
from helpers.tiny import load_reference, reference_logits

import gemmule

PROMPT = random_ids(120)


def test_a_converted_folder_is_the_same_model_in_transformers(tiny, tmp_path):
    gemmule.convert(tiny("vaultgemma").folder, tmp_path / "out")
    converted = load_reference(tmp_path / "out")
    assert type(converted).__name__ == "VaultGemmaForCausalLM"
    np.testing.assert_array_equal(reference_logits(converted, PROMPT), tiny("vaultgemma").logits(PROMPT))


def test_its_weights_cache_opens_alone(tiny, tmp_path):
    gemmule.load(tiny("vaultgemma").folder, weights_cache=tmp_path / "cache").close()
    with gemmule.load(tmp_path / "cache", precision="float32") as model:
        np.testing.assert_allclose(model.logits(PROMPT), tiny("vaultgemma").logits(PROMPT), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["out.gguf", "out.sbs"])
def test_formats_without_its_architecture_refuse_it(tiny, tmp_path, name):
    with pytest.raises(gemmule.UnsupportedError, match="VaultGemma"):
        gemmule.convert(tiny("vaultgemma").folder, tmp_path / name)
    assert not any(tmp_path.iterdir())
