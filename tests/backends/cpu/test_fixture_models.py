"""Whole models against logits that transformers recorded. No PyTorch is needed, so qemu can run this."""

import numpy as np
import pytest
from helpers import DATA, mean_kl
from helpers.engines import load_with
from helpers.targets import COMPILERS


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
