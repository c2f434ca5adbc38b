"""bitsandbytes' NF4, FP4 and int8."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import FORMATS
from gemmule.codecs.grouped import Codes, unpack_bits
from gemmule.codecs.tensor import Bytes, Tensor
from gemmule.core.files import parse_json_object
from gemmule.core.settings import Settings
from gemmule.formats.hf.packed.module import FLOATS, Module, bytewise, without_sign
from gemmule.formats.hf.safetensors import BYTES

_STATE = "weight.quant_state.bitsandbytes__"
_MOST_STATE_BYTES = 1 << 16

Scales = Callable[[NDArray[np.int64]], NDArray[np.float32]]  # of the blocks with these numbers


def read_int8(module: Module) -> Tensor:
    codes = module.take("weight", ("i8",))
    if len(codes.shape) != 2 or codes.shape[1] != module.columns:
        raise module.unsupported(f"its codes have shape {list(codes.shape)}, for rows of {module.columns} weights")
    largest = module.take("SCB", FLOATS, codes.shape[:1])
    if "weight_format" in module.parts and module.take("weight_format", ("u8",), ()).read(0, 1)[0]:
        raise module.unsupported("its codes are in tiles for one kind of GPU")
    scales = Tensor.computed((codes.rows, 1), lambda: largest.values() / np.float32(127), largest.origin)
    return module.matrix(Codes("int8"), without_sign(codes), scales)


def read_4bit(module: Module) -> Tensor:
    """Its blocks run on from one row into the next."""
    state = _read_state(module)
    kind = state.get("quant_type", str)
    shape = state.get("shape", list)
    if kind not in ("nf4", "fp4"):
        raise module.unsupported(f"its type is {kind!r}")
    # Training on several GPUs labels the same bytes as floats.
    codes = module.take("weight", ("u8", "i8", *FLOATS))
    rows, columns = codes.byte_count * 2 // module.columns, module.columns
    if shape != [rows, columns] or (rows * columns + 1) // 2 != codes.byte_count:
        raise module.unsupported(f"it has shape {shape} in {codes.byte_count} bytes, for rows of {columns} weights")
    module.take("weight.quant_map", FLOATS, (16,))  # its own kernels go by the type too
    block = state.size("blocksize")
    scales_of = _scales(module, state, -(-rows * columns // block))
    size = math.gcd(block, columns)

    def scale_rows(start: int, stop: int) -> Bytes:
        return scales_of(np.arange(start * columns, stop * columns, size) // block).view(np.uint8)

    scales = Tensor((rows, columns // size), FORMATS["f32"], codes.read).with_rows(FORMATS["f32"], scale_rows)
    return module.matrix(Codes(kind), _stream(codes, rows, columns), scales)


def _read_state(module: Module) -> Settings:
    part = next((part for part in module.parts if part.startswith(_STATE)), _STATE + "nf4")
    text = module.take(part, ("u8",))
    encoded = text.read(0, min(text.byte_count, _MOST_STATE_BYTES)).tobytes()
    return Settings(module.path, parse_json_object(module.path, encoded), f"{module.name}.{part}: ")


def _stream(codes: Tensor, rows: int, columns: int) -> Tensor:
    """The file has the first of two codes in the high nibble, and an odd row ends inside a byte."""
    stream = Tensor((rows, (columns + 1) // 2), BYTES, codes.read)
    if columns % 2 == 0:
        return bytewise(stream, _swapped)

    def aligned(start: int, stop: int) -> Bytes:
        whole = unpack_bits(_swapped(codes.read(0, codes.byte_count)), 4, rows * columns).reshape(rows, columns)
        even = np.pad(whole[start:stop], ((0, 0), (0, 1)))
        return np.asarray(even[:, ::2] | even[:, 1::2] << 4, np.uint8)

    return stream.with_rows(BYTES, aligned)


def _swapped(pairs: Bytes) -> Bytes:
    return np.asarray(pairs << 4 | pairs >> 4, np.uint8)


def _scales(module: Module, state: Settings, blocks: int) -> Scales:
    if not state.has("nested_blocksize"):
        plain = module.take("weight.absmax", FLOATS, (blocks,))
        return lambda numbers: plain.values()[numbers]
    size = state.size("nested_blocksize")
    codes = module.take("weight.absmax", ("u8",), (blocks,))
    table = module.take("weight.nested_quant_map", FLOATS, (256,))
    largest = module.take("weight.nested_absmax", FLOATS, (-(-blocks // size),))
    mean = np.float32(state.optional_number("nested_offset") or 0)
    return lambda numbers: table.values()[codes.read(0, blocks)[numbers]] * largest.values()[numbers // size] + mean
