"""Each number format on MLX, against the values that the gguf package or our codecs decode."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.ggufs import TYPES, random_rows

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.codecs import bf16
from gemmule.codecs.grouped import format_named
from gemmule.codecs.tensor import Tensor

mx = pytest.importorskip("mlx.core")

from gemmule.backends.mlx.matrices import Affine, Dense, Tabled  # noqa: E402
from gemmule.backends.mlx.weights import Loader, expanded_types, loaded_bytes  # noqa: E402

GROUPED = [
    *(f"uint{bits}_g64_bf16" for bits in range(1, 9)),
    *("int4_g16_f16", "uint4_g16_f32", "int8_g256_f32", "uint4_g256_f16", "int2_g128_bf16"),
    *("nf4_g64_f32", "fp4_g256_f32", "e2m1_g16_bf16"),
]
TABLED = ("iq4", "mxfp4", "sfp", "nf4", "fp4", "e2m1")
DENSE = ("f32", "f16", "bf16", "iq2_xs")
EXPERTS, HEIGHT = 10, 3


def random_tensor(name, rng):
    """A grouped format's rows end inside a block."""
    stored, rows = format_named(name), EXPERTS * HEIGHT
    if name in GROUPED:
        columns = 300
        data = rng.integers(0, 256, (rows, stored.byte_count(columns)), np.uint8)
        fields = data.reshape(-1, stored.block_bytes)[:, : stored.codes_start]
        numbers = rng.normal(0, 0.1, (len(fields), stored.codes_start // stored.field.block_bytes)).astype(np.float32)
        as_stored = {"f32": numbers, "f16": numbers.astype(np.float16), "bf16": bf16.encode(numbers)}
        fields[:] = as_stored[stored.field.name].view(np.uint8)
        values = stored.decode(data)[:, :columns]
    else:
        data, values = random_rows(name, rows, columns := 512, rng)
    return Tensor((rows, columns), stored, lambda at, count: data.reshape(-1)[at : at + count]), values


def assert_product(ours, x, matrices):
    """`matrices` has one for each row of x, or one for all."""
    expected = (x[:, None].astype(np.float64) * matrices).sum(-1)
    np.testing.assert_allclose(
        np.array(ours), expected, rtol=0, atol=2e-6 * np.abs(x[:, None] * matrices).sum(-1).max()
    )


@pytest.mark.parametrize("name", [*TYPES, "mxfp4", "sfp", "iq2_xs", *GROUPED])
def test_rows_products_and_experts(name, monkeypatch):
    monkeypatch.setattr("gemmule.codecs.tensor.SLAB_BYTES", 16_000)
    monkeypatch.setattr("gemmule.backends.mlx.matrices.WORKING_BYTES", 32_000)
    rng = np.random.default_rng(0)
    tensor, values = random_tensor(name, rng)
    if name not in DENSE:
        tensor, values = replace(tensor, scale=0.5), values / 2
    matrix = Loader(mx.float32, recoder(Compiler.from_environment(), 1)).matrix("m", tensor, None)
    assert type(matrix) is (Dense if name in DENSE else Tabled if name.startswith(TABLED) else Affine)
    assert loaded_bytes({"m": tensor}, {}, mx.float32) == {"m": sum(part.nbytes for part in matrix.parts.values())}
    assert expanded_types({"m": tensor}, {}) == ["IQ2_XS"] * (name == "iq2_xs")

    picks = rng.integers(0, len(values), 40)
    np.testing.assert_allclose(np.array(matrix.taken(mx.array(picks)).values()), values[picks], rtol=1e-6, atol=1e-6)
    x = rng.normal(0, 1, (7, values.shape[1])).astype(np.float32)
    assert_product(matrix.product(mx.array(x)), x, values)
    for experts in ([2, 9], [0, 0, 3, 4, 4, 4, 9]):  # a few are copied, and more are read in place
        rows = x[: len(experts)]
        ours = matrix.expert_product(mx.array(rows), mx.array(experts, mx.uint32), EXPERTS)
        assert_product(ours, rows, values.reshape(EXPERTS, HEIGHT, -1)[experts])
