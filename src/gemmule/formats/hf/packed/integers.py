"""Whole numbers times a scale for each row or group: compressed-tensors, and transformers' `gemma` method."""

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.grouped import Codes, unpack_bits
from gemmule.codecs.tensor import Tensor
from gemmule.formats.hf.packed.module import FLOATS, Module, without_sign


def read_words(module: Module) -> Tensor:
    """compressed-tensors' pack-quantized."""
    codes = module.take("weight_packed", ("i32",))
    scales = module.take("weight_scale", FLOATS)
    module.take("weight_shape", ("i32", "i64"), (len(codes.shape),))  # the config says the same
    bits = module.code_bits(codes)
    if "weight_zero_point" not in module.parts:
        return module.matrix(Codes(f"int{bits}"), codes, scales)
    module.group_size(codes, scales)
    # Zero points are packed down the columns.
    zeros = module.take("weight_zero_point", ("i32",), (-(-codes.rows * bits // 32), scales.shape[-1]))

    def offsets() -> NDArray[np.float32]:
        columns = zeros.transposed()
        return unpack_bits(columns.read_rows(0, columns.rows), bits, codes.rows).T * -scales.values()

    fields = (Tensor.computed(scales.shape, values, scales.origin) for values in (scales.values, offsets))
    return module.matrix(Codes(f"uint{bits}"), codes, *fields)


def read_bytes(module: Module, codes_part: str = "weight", scales_part: str = "weight_scale") -> Tensor:
    """Signed bytes, or unsigned ones that hold two or four codes."""
    codes = module.take(codes_part, ("u8", "i8"))
    scales = module.take(scales_part, FLOATS)
    bits = module.code_bits(codes)
    if (codes.format.name, bits) not in (("i8", 8), ("u8", 4), ("u8", 2)):
        raise module.unsupported(f"it has codes of {bits} bits in {codes.format.name.upper()}")
    return module.matrix(Codes(f"int{bits}"), without_sign(codes) if bits == 8 else codes, scales)


def read_table(module: Module) -> Tensor:
    return read_bytes(module, "embedding_quantized", "embedding_scale")
