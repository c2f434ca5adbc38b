"""The kernels on the formats of packed safetensors, against NumPy. tests/formats/packed checks what NumPy decodes."""

import numpy as np
import pytest
from helpers.matmul import assert_product, look_up_all, multiply, rounded_to_int8
from helpers.targets import COMPILERS

from gemmule.backends.cpu.weights import load_weights
from gemmule.codecs import bf16
from gemmule.codecs.grouped import format_named
from gemmule.codecs.tensor import Tensor

SHAPE = (45, 512)
NATIVE = next(name for name in COMPILERS if "emulated" not in name)
# Each width, size of group and type of scale once, and on the other targets each way into the dot product.
NAMES = ["int1_g32_f16", "int2_g256_f32", "uint3_g128_bf16", "uint4_g64_bf16", "int4_g32_bf16", "uint5_g16_f16"]
NAMES += ["uint6_g32_f32", "int7_g32_bf16", "uint8_g64_bf16", "int8_g128_f32", "nf4_g64_f32", "e2m1_g16_bf16"]
CASES = [(NATIVE, name) for name in NAMES]
CASES += [
    (target, "uint8_g64_bf16")
    for target in COMPILERS
    if target != NATIVE and "bf16" not in target and "amx" not in target
]


def random_matrix(name):
    rng = np.random.default_rng(0)
    kind = format_named(name)
    blocks = rng.integers(0, 256, (SHAPE[0] * SHAPE[1] // kind.block_values, kind.block_bytes), np.uint8)
    blocks[:2], blocks[2:4] = 0, 255  # the extremes, where a sum might saturate
    fields = rng.normal(size=(len(blocks), kind.codes_start // kind.field.block_bytes)).astype(np.float32)
    encode = {"bf16": bf16.encode, "f16": np.float16, "f32": np.float32}[kind.field.name]
    blocks[:, : kind.codes_start] = encode(fields).view(np.uint8)
    return Tensor(SHAPE, kind, lambda offset, count: blocks.reshape(-1)[offset : offset + count])


@pytest.mark.parametrize(("target", "name"), CASES)
def test_unpacking_is_exact_and_products_match(target, name):
    compiler, tensor = COMPILERS[target], random_matrix(name)
    matrix = load_weights({"w": tensor}, {}, compiler, threads=1).matrices["w"]
    weights = tensor.values()
    assert matrix.packed.nbytes == 64 * tensor.row_bytes
    assert np.array_equal(look_up_all(compiler, matrix), weights)
    if name.startswith("nf4"):  # the integer matmul has its table in 127ths
        groups = weights.reshape(-1, 64)
        scales = tensor.format.fields(tensor.read_rows(0, tensor.rows)).view(np.float32)
        weights = np.nan_to_num(np.rint(groups / scales * 127) / 127 * scales).reshape(SHAPE)
    x = np.random.default_rng(1).standard_t(3, (19, SHAPE[1])).astype(np.float32)
    x[0] = 1
    out = multiply(compiler, matrix, x, rounded=True)
    assert_product(out, rounded_to_int8(x, compiler, matrix), weights)
    for count in (1, 3):
        assert np.array_equal(multiply(compiler, matrix, x[:count], rounded=True), out[:count])
