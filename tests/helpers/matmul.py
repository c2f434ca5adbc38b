"""Running the kernels on one packed matrix."""

import numpy as np

from gemmule.backends.cpu.kernels import activations, matmul, rows
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.plan import Call, Plan


def multiply(compiler, matrix, x, rounded, bias=None, up=None):
    """With `up`, the gated product of the two matrices."""
    tokens = np.array([len(x)])
    x = np.pad(x, ((0, 0), (0, matrix.strips * 32 - x.shape[1])))
    out = np.full((len(x), padded(matrix.rows)), np.nan, np.float32)
    bias = np.pad(np.zeros(matrix.rows, np.float32) if bias is None else bias, (0, out.shape[1] - matrix.rows))
    rounding, calls = activations.rounding_for(compiler.target, matrix.layout) if rounded else None, []
    if rounding:
        floats, x = x, np.zeros(len(x) * matrix.strips * rounding.size, np.uint8)
        calls.append(Call(Kernel.of(activations.quantize, rounding=rounding), (floats, x, tokens, matrix.strips)))
    kernel = Kernel.of(matmul.matmul, layout=matrix.layout, rounding=rounding, gate=up and matmul.Gate("silu", None))
    sides = [part for side in (matrix, up or matrix) for part in (side.packed, bias, side.scale)]
    calls.append(Call(kernel, (x, out, tokens, matrix.bands, matrix.strips, *sides)))
    Plan(compiler, 2, calls).run()
    assert not out[:, matrix.rows :].any()
    return out[:, : matrix.rows]


def rounded_to_int8(x, compiler, matrix):
    groups = x.reshape(len(x), -1, 32)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    if activations.rounding_for(compiler.target, matrix.layout).bounded_pairs:
        largest = np.maximum(largest, np.abs(groups[..., ::2] + groups[..., 1::2]).max(axis=-1, keepdims=True))
    return (np.rint(groups * (np.float32(127) / largest)) * largest / 127).reshape(x.shape)


def assert_product(actual, x, weights, bias=0):
    expected = x.astype(np.float64) @ weights.T.astype(np.float64) + bias
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * (np.abs(x) @ np.abs(weights).T).max())


def look_up_all(compiler, matrix):
    ids = np.arange(matrix.rows, dtype=np.int32)
    out = np.zeros((matrix.rows, matrix.strips * 32), np.float32)
    arguments = (ids, matrix.packed, out, out, np.array([len(ids)]), matrix.strips, matrix.scale)
    Plan(compiler, 2, [Call(Kernel.of(rows.embed, layout=matrix.layout), arguments)]).run()
    return out
