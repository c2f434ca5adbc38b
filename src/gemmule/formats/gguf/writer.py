"""Writing GGUF, with the `gguf` package's header."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gemmule.codecs.tensor import Tensor
from gemmule.formats.output import Part, Written

ALIGNMENT = 32

_INTEGER_TYPES = {int: gguf.GGUFValueType.UINT32, np.int32: gguf.GGUFValueType.INT32}


def general_keys(name: str, quantize: str | None) -> dict[str, Any]:
    keys = {"general.type": "model", "general.name": name, "general.quantization_version": gguf.GGML_QUANT_VERSION}
    if quantize:
        file_type = "ALL_F32" if quantize == "f32" else f"MOSTLY_{quantize.upper()}"
        keys["general.file_type"] = int(gguf.LlamaFileType[file_type])
    return keys


def gguf_parts(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[Part]:
    header = _header(architecture, metadata, tensors)
    parts: list[Part] = [header, bytes(-len(header) % ALIGNMENT)]
    for name, tensor in tensors.items():
        parts += [Written(name, tensor, [tensor.origin]), bytes(-tensor.byte_count % ALIGNMENT)]
    return parts


def _header(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:  # the library writes headers to files only
        path = Path(folder) / "header"
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in metadata.items():
            writer.add_key_value(key, value, _INTEGER_TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value))
        for name, tensor in tensors.items():
            kind = gguf.GGMLQuantizationType[tensor.format.name.upper()]
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.byte_count, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        return path.read_bytes()
