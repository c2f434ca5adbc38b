"""The search for scales and error feedback, against the `gguf` package's decoders and plain linear algebra."""

import gguf
import numpy as np
import pytest
from helpers.targets import CHECKED, SHIPPED

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.codecs import bf16
from gemmule.codecs.grids import GRIDS
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.quantization.feedback import Feedback
from gemmule.quantization.rounding import Rounder

every_grid = pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)


@pytest.fixture
def rounder():
    return Rounder(Compiler.from_environment(), 2)


def decoded(stored, name):
    return gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[name.upper()])


def by_the_usual_rule(values, name):
    return decoded(gguf.quants.quantize(values, gguf.GGMLQuantizationType[name.upper()]), name)


def weights(rows=37, columns=512):
    return (0.02 * np.random.default_rng(0).standard_t(6, (rows, columns))).astype(np.float32)


def correlated_inputs(count, columns=512):
    random = np.random.default_rng(1)
    mixing = random.normal(size=(columns, columns)) / np.arange(1, columns + 1)[:, None] ** 0.7
    mixing *= random.lognormal(0, 0.5, columns)
    return (random.normal(size=(count, columns)) @ mixing).astype(np.float32)


@every_grid
def test_the_gguf_package_reads_what_was_meant_and_feedback_lowers_the_error_on_other_inputs(rounder, grid):
    original, inputs = weights(), correlated_inputs(3000)
    errors = []
    for feedback in (None, Feedback.of(inputs[:2000], grid)):
        stored, values = rounder.round(original, grid, feedback)
        np.testing.assert_allclose(decoded(stored, grid.name), values, rtol=0, atol=1e-7)
        errors.append(np.square(inputs[2000:] @ (values - original).T).mean())
    levels = len(grid.levels or range(grid.low, grid.high + 1))
    assert errors[0] < 3 / levels**2 * np.square(inputs[2000:] @ original.T).mean()
    assert errors[1] < 0.3 * errors[0]


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_the_search_beats_the_usual_rule(rounder, name):
    original = weights()
    ours = np.square(rounder.round(original, GRIDS[name])[1] - original).mean()
    assert ours < 0.93 * np.square(by_the_usual_rule(original, name) - original).mean()


@every_grid
def test_blocks_that_are_zero_constant_one_sided_tiny_or_spiked(rounder, grid):
    original = weights(8, 256)
    original[0] = 0
    original[1] = 0.25
    original[2] = -0.25
    original[3] = abs(original[3]) + 0.1
    original[4] = -abs(original[4]) - 0.1
    original[5] *= 1e-30
    original[6, 7] = 300
    original[7, :32] = 0
    for feedback in (None, Feedback.of(np.zeros((0, 256), np.float32), grid)):
        values = decoded(rounder.round(original, grid, feedback)[0], grid.name)
        assert (abs(values - original).max(axis=1) <= 0.25 * abs(original).max(axis=1) + 1e-20).all()


@pytest.mark.parametrize("compiler", [CHECKED["generic"], *SHIPPED.values()], ids=["generic", *SHIPPED])
def test_every_target_rounds_as_well(rounder, compiler):
    original, inputs, grid = weights(), correlated_inputs(1000), GRIDS["q4_k"]
    feedback = Feedback.of(inputs, grid)
    errors = [
        np.square(inputs @ (decoded(each.round(original, grid, feedback)[0], "q4_k") - original).T).mean()
        for each in (rounder, Rounder(compiler, 1))
    ]
    assert errors[1] == pytest.approx(errors[0], rel=0.05)


@pytest.mark.parametrize(("columns", "name"), [(32, "q4_0"), (608, "q4_0"), (768, "q6_k")])
def test_feedback_keeps_blocks_together_and_finds_each_columns_variance_given_the_later_ones(
    monkeypatch, columns, name
):
    monkeypatch.setattr("gemmule.quantization.feedback._SHRINKAGE", 0)
    inputs, grid = correlated_inputs(1500, columns), GRIDS[name]
    feedback = Feedback.of(inputs, grid)
    assert sorted(feedback.order) == list(range(columns))
    for size in (grid.group, grid.block):
        assert not np.ptp(feedback.order.reshape(-1, size) // size, axis=1).any()
    ordered = inputs[:, feedback.order].astype(np.float64)
    hessian = ordered.T @ ordered / np.square(ordered).sum(axis=0).mean() + 0.01 * np.eye(columns)
    expected = np.linalg.cholesky(np.linalg.inv(hessian)).diagonal() ** -2
    np.testing.assert_allclose(feedback.importance, expected, rtol=2e-3)


def trained_for_q4_0():
    """Published in bfloat16. A block's levels reach anywhere from 1 to 8."""
    random = np.random.default_rng(2)
    reach = random.integers(1, 9, (40, 16, 1))
    levels = np.minimum(random.integers(-reach, reach + 1, (40, 16, 32)), 7)
    exact = (levels * random.normal(0, 0.01, (40, 16, 1)).astype(np.float16)).astype(np.float32).reshape(40, 512)
    return bf16.decode(bf16.encode(exact))


@pytest.mark.parametrize("way", ["generic", *SHIPPED, "search", "feedback"])
def test_weights_trained_for_q4_0_land_back_on_their_grid(rounder, way):
    original, grid = trained_for_q4_0(), GRIDS["q4_0"]
    if way in ("search", "feedback"):
        stored, _ = rounder.round(
            original, grid, Feedback.of(correlated_inputs(1000), grid) if way != "search" else None
        )
    else:
        tensor = Tensor.computed(original.shape, lambda: original, Origin())
        stored = recoder((CHECKED | SHIPPED)[way], 1).to(tensor, "q4_0").read_rows(0, 40)

    def relative_error(values):
        return np.linalg.norm(values - original) / np.linalg.norm(original)

    assert relative_error(by_the_usual_rule(original, "q4_0")) > 0.04
    assert relative_error(decoded(stored, "q4_0")) < 0.004
