"""Whole models against logits that transformers recorded. No PyTorch is needed, so qemu can run this."""

import dataclasses

import numpy as np
import pytest
from helpers import DATA, mean_kl, random_ids
from helpers.engines import load_with
from helpers.targets import COMPILERS, SHIPPED


@pytest.mark.parametrize("name", [name for name in COMPILERS if "emulated" not in name])
def test_a_whole_model(name):
    compiler = COMPILERS[name]
    folder = DATA / "sbs" / "tiny-gemma2"
    expected = np.load(folder / "bf16.expected.npz")
    ids = [*expected["prompt"], *expected["greedy"][:-1]]
    with load_with(folder / "hf", compiler=compiler, threads=2, precision="float32") as model:
        np.testing.assert_allclose(model.logits(ids), expected["hf_logits"], rtol=0, atol=1e-3)
    with load_with(folder / "hf", compiler=compiler, threads=2, quantize="q8_0") as model:
        logits = model.logits(ids)
    with load_with(folder / "hf", compiler=compiler, quantize="q8_0", precision="float32") as model:
        assert mean_kl(model.logits(ids), logits) < 0.003
    with load_with(
        folder / "hf", compiler=compiler, threads=1, quantize="q8_0", step_tokens=1, step_outputs=1
    ) as model:
        assert np.array_equal(model.logits(ids), logits)


@pytest.mark.parametrize("name", list(SHIPPED)[:1])
def test_optimised_code_gives_the_bits_of_checked_code(name):
    """On a model with head norms and SFP weights, in the default precision, on the best target."""
    shipped, folder = SHIPPED[name], DATA / "sbs" / "tiny-gemma3"
    ids, logits = random_ids(70), []
    for compiler in (shipped, dataclasses.replace(shipped, checked=True)):
        with load_with(folder / "sfp.sbs", compiler=compiler, threads=2) as model:
            logits.append(model.logits(ids))
    assert np.array_equal(*logits)
