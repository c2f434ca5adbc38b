"""Every number format, in both precisions, on every target, against the gguf package and NumPy."""

import re

import gguf
import numpy as np
import pytest
from helpers.ggufs import HALF_FIELDS, RARE_TYPES, TYPES, Type, random_rows
from helpers.matmul import assert_product, look_up_all, multiply, rounded_to_int8
from helpers.targets import CHECKED, COMPILERS

from gemmule.backends.cpu.kernels import activations
from gemmule.backends.cpu.targets import runnable_targets
from gemmule.backends.cpu.weights import load_weights, loaded_bytes
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.tensor import Tensor

_BUT_BF16 = {name: compiler for name, compiler in COMPILERS.items() if not compiler.target.has_bf16_dot}
every_target = pytest.mark.parametrize("compiler", _BUT_BF16.values(), ids=_BUT_BF16)


def load_matrix(compiler, name, stored, shape, quantize=None):
    tensor = Tensor(shape, FORMATS[name], lambda offset, count: stored.reshape(-1)[offset : offset + count])
    return load_weights({"w": tensor}, {"w": quantize} if quantize else {}, compiler, threads=2).matrices["w"]


def rounded_to_bf16(x):
    return gguf.quants.dequantize(gguf.quants.quantize(x, Type.BF16), Type.BF16)


def every_target_with(names):
    """An emulated target is slow to compile, so it gets one format of each kind."""
    kinds = {
        target: ("f16", "sfp", "q4_0", "q5_1", "q8_0", "q6_k", "iq4_nl") for target in COMPILERS if "emulated" in target
    }
    kinds |= {
        target: ("bf16", "sfp") if "amd" in target else ("bf16",) for target in COMPILERS if "bf16" in target
    }  # all else is VNNI's
    kinds |= {target: ("bf16", "sfp", "q4_0") for target in COMPILERS if "amx" in target}
    kinds |= {target: ("bf16", "q4_0", "q4_k", "q8_0", "q6_k") for target in COMPILERS if "i8mm" in target}
    cases = [(target, name) for target in COMPILERS for name in names if name in kinds.get(target, names)]
    return pytest.mark.parametrize(
        ("compiler", "name"), [pytest.param(COMPILERS[t], n, id=f"{t}-{n}") for t, n in cases]
    )


@every_target_with([*TYPES, "sfp"])
def test_matches_dequantize_and_numpy(compiler, name):
    rng = np.random.default_rng(1)
    block = FORMATS[name].block_values
    shape = (77, {1: 301, 32: 352, 256: 768}[block])
    stored, weights = random_rows(name, *shape, rng)
    matrix, bias = load_matrix(compiler, name, stored, shape), rng.normal(size=shape[0]).astype(np.float32)
    x = rng.standard_t(3, (activations.BATCH_TOKENS + 15, shape[1])).astype(np.float32)

    for rounded in (False, True) if activations.rounding_for(compiler.target, matrix.layout) else (False,):
        out = multiply(compiler, matrix, x, rounded, bias)
        seen = x
        if rounded:
            seen = rounded_to_bf16(x) if name in ("bf16", "sfp") else rounded_to_int8(x, compiler, matrix)
        assert_product(out, seen, weights, bias)
        for count in (1, 2, 7, 8, 15, 16, 17, 48, activations.BATCH_TOKENS + 1):
            assert np.array_equal(multiply(compiler, matrix, x[-count:], rounded, bias), out[-count:])


def rare_cases():
    """Gathers are slow to compile. So the best target gets every format, and the others one of each kind."""
    best = f"{runnable_targets()[0].name}-shipped"
    kinds = {
        target: ("iq1_m", "iq2_xs", "iq3_xxs", "nvfp4", "tq1_0")
        for target in CHECKED
        if not re.search("bf16|amx", target)
    }
    kinds |= {
        target: ("iq2_xs",) for target in kinds if "vnni" in target or "i8mm" in target
    }  # only the dot product differs
    kinds[best] = RARE_TYPES
    return [pytest.param(COMPILERS[t], name, id=f"{t}-{name}") for t, names in kinds.items() for name in names]


@pytest.mark.parametrize(("compiler", "name"), rare_cases())
def test_rare_formats_match_dequantize_and_numpy(compiler, name):
    rng = np.random.default_rng(5)
    filled = [random_rows(name, 1, 768, rng, fill=fill) for fill in (0x00, 0x7F, 0x80, 0xFF)]
    stored, weights = map(np.concatenate, zip(random_rows(name, 73, 768, rng), *filled, strict=True))
    matrix = load_matrix(compiler, name, stored, weights.shape)
    x = rng.standard_t(3, (20, 768)).astype(np.float32)
    x[:4] = np.where(weights[-4:] < 0, -1, 1)  # the largest sums that those rows can have
    out = multiply(compiler, matrix, x, rounded=True)
    assert_product(out, rounded_to_int8(x, compiler, matrix), weights)
    for count in (1, 2, 7):
        assert np.array_equal(multiply(compiler, matrix, x[-count:], rounded=True), out[-count:])


@pytest.mark.parametrize("name", RARE_TYPES)
def test_rare_formats_decode_exactly_and_add_no_bytes(name):
    """There are enough blocks to hold every point of a grid, and every one-byte scale."""
    compiler, rng = CHECKED[runnable_targets()[0].name], np.random.default_rng(6)
    stored, _ = random_rows(name, 256, 1024, rng)
    if "fp4" in name:
        stored[:, 0] = np.arange(256)
    with np.errstate(over="ignore"):
        expected = gguf.quants.dequantize(stored, Type[name.upper()])
    matrix = load_matrix(compiler, name, stored, expected.shape)
    assert np.array_equal(look_up_all(compiler, matrix), expected)
    assert matrix.packed.nbytes == stored.nbytes


@every_target
def test_a_gate_multiplies_two_results(compiler):
    rng = np.random.default_rng(4)
    gate, up = (load_matrix(compiler, "q4_0", random_rows("q4_0", 77, 96, rng)[0], (77, 96)) for _ in range(2))
    x = rng.normal(size=(5, 96)).astype(np.float32)
    gates, ups = (multiply(compiler, matrix, x, True).astype(np.float64) for matrix in (gate, up))
    np.testing.assert_allclose(multiply(compiler, gate, x, True, up=up), gates / (1 + np.exp(-gates)) * ups, 1e-5, 1e-9)


@every_target_with(HALF_FIELDS)
def test_extreme_codes_neither_overflow_nor_saturate(compiler, name):
    x = np.array([[1.0] * 256, [-1.0] * 256, [1.0, -1.0] * 128], np.float32)
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        stored, weights = random_rows(name, 32, 256, np.random.default_rng(fill), fill=fill)
        matrix = load_matrix(compiler, name, stored, (32, 256))
        assert_product(multiply(compiler, matrix, x, True), rounded_to_int8(x, compiler, matrix), weights)


@every_target
def test_zero_and_nan_activations_stay_in_their_rows(compiler):
    stored, _ = random_rows("q4_0", 32, 64, np.random.default_rng(0))
    x = np.zeros((3, 64), np.float32)
    x[1, 5], x[2] = np.nan, 1e30
    out = multiply(compiler, load_matrix(compiler, "q4_0", stored, (32, 64)), x, True)
    assert not out[0].any() and np.isnan(out[1]).all() and np.isfinite(out[2]).all()


@pytest.mark.parametrize("name", [*TYPES, "sfp"])
def test_packing_is_lossless_and_adds_no_bytes(name):
    compiler = next(each for each in COMPILERS.values() if "emulated" not in each.target.name)
    stored, weights = random_rows(name, 64, 512, np.random.default_rng(2))
    matrix = load_matrix(compiler, name, stored, (64, 512))
    np.testing.assert_allclose(look_up_all(compiler, matrix), weights, rtol=0, atol=1e-6)
    assert matrix.packed.nbytes == stored.nbytes == loaded_bytes({"w": Tensor((64, 512), FORMATS[name], None)}, {})["w"]


@every_target
@pytest.mark.parametrize(
    ("old", "new"), [("f32", "q4_0"), ("f32", "q8_0"), ("f32", "bf16"), ("q5_0", "f32"), ("sfp", "f32")]
)
def test_conversion_rounds_as_the_gguf_package_does(compiler, old, new):
    stored, weights = random_rows(old, 45, 256, np.random.default_rng(3))
    if old == "f32":  # a block of zeros, and one full of ties
        weights[0, :32], weights[1, :32] = 0, [127, *np.arange(-15, 16) + 0.5]
        stored = weights.view(np.uint8)
    kind = Type[new.upper()]
    expected = gguf.quants.dequantize(gguf.quants.quantize(weights, kind), kind)
    assert np.array_equal(look_up_all(compiler, load_matrix(compiler, old, stored, (45, 256), new)), expected)
