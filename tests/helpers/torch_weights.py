"""For the tests of packed weights on PyTorch's devices."""

import os

import gguf
import numpy as np
from torch.utils._python_dispatch import TorchDispatchMode

from gemmule.backends.torch.packed import PackedMatrix
from gemmule.backends.torch.repacking import layout_of, repacked
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.tensor import Tensor

CUDA_DEVICES = [name for name in os.environ.get("GEMMULE_TEST_DEVICES", "").split() if "cuda" in name]
# The sizes of a Gemma 4 whose matrices all hold whole blocks of 32.
WHOLE_BLOCKS = {"hidden_size": 96, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 24}


def tensor_of(stored, number_format, **fields):
    shape = (len(stored), stored.shape[1] // number_format.block_bytes * number_format.block_values)
    return Tensor(shape, number_format, lambda at, count: stored.reshape(-1)[at : at + count], **fields)


def random_matrix(name, rows, columns, place):
    """Of random bits but for its scales, and the values that the gguf package finds in it."""
    number_format, rng = FORMATS[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (rows * columns // number_format.block_values, number_format.block_bytes), np.uint8)
    for at in number_format.half_scales:
        blocks[:, at : at + 2] = rng.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if name == "mxfp4":
        blocks[:, 0] = rng.integers(118, 124, len(blocks))
    stored = blocks.reshape(rows, -1)
    tensor = tensor_of(stored, number_format)
    values = gguf.quants.dequantize(stored, gguf.GGMLQuantizationType[name.upper()])
    return repacked(tensor, layout_of(tensor), place), values


def held_bytes(model):
    """Of all the memory that its weights keep alive."""
    weights, storages = model.runner.engine.backend()._weights, {}
    for matrix in (*weights.tensors.values(), *weights._joined.values()):
        for tensor in (*matrix.planes, matrix.table) if isinstance(matrix, PackedMatrix) else [matrix]:
            if tensor is not None:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(storages.values())


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **kwargs or {})

    @staticmethod
    def reads_back(ops):
        return [op for op in ops if any(word in op for word in ("item", "scalar_dense", "nonzero"))]
