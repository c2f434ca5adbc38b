"""Compile Triton's kernels for GPUs that need not be there, at the published models' shapes.

    python tests/backends/torch/compile_kernels.py 75 86 90 [--formats q4_0 q6_k] [--columns 2304 21504] [--experts]

Each compiled kernel is printed once, as a line of JSON. Its stack holds the registers that a thread spills.
"""

import argparse
import json
import re
import subprocess
from itertools import product
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from gemmule.backends.torch.attention import LayerCache
from gemmule.backends.torch.cuda import attention, matmuls
from gemmule.backends.torch.cuda.fused import FusedDecoderOps
from gemmule.backends.torch.packed import PackedMatrix, Planes
from gemmule.backends.torch.repacking import _described
from gemmule.codecs.blocks import BLOCK_FORMATS
from gemmule.codecs.formats import FORMATS

# Head size, query heads for each K/V head, and whether scores are capped (Gemma 2), or queries and keys normalised.
HEADS = [
    (128, 2, "capped"),  # Gemma 2 27B
    (256, 2, "capped"),  # the other Gemma 2 models
    (128, 2, "normalised"),  # Gemma 3 27B
    (256, 8, "normalised"),  # the other Gemma 3 models, and Gemma 4's sliding layers, with the largest group
    (512, 16, "normalised"),  # Gemma 4's global layers, likewise
]
HIDDEN_SIZES = (640, 1152, 2304, 5376)  # a norm is compiled for the next power of two
NO_FALLBACKS = SimpleNamespace(run=lambda name, kernel, plain, variant=None: kernel())


def compile_instead_of_launching(gpu):
    """For whichever capability `gpu` has at the time."""
    driver = SimpleNamespace(get_current_device=lambda: gpu.capability, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", gpu.capability, 32)
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def compile_only(*arguments, **options):
        kernel = run(*arguments, **options | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", kernel.metadata_group[f"{kernel.name}.cubin"]]
            registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)).groups()
            sizes = {"shared_bytes": kernel.metadata.shared, "registers": int(registers), "stack_bytes": int(stack)}
            print(json.dumps(vars(gpu) | {"name": kernel.name} | sizes), flush=True)

    triton.JITFunction.run = compile_only


def packed_matmuls(name, columns, dtype, experts):
    layout, _ = _described(FORMATS[name])
    planes = [each and torch.empty((64, each[0]), dtype=each[1]) for each in layout.plane_shapes(columns)]
    matrix = PackedMatrix(layout, Planes(*planes), torch.empty(16) if layout.table else None, dtype)
    kernels, ids = matmuls.TritonMatmuls(NO_FALLBACKS), torch.zeros(2, dtype=torch.int64)
    for tokens in (1, 16, 64):
        if experts:
            kernels.chosen_products(torch.empty(2, tokens, columns), matrix, 2, ids)
        else:
            kernels.product(torch.empty(tokens, columns), matrix)
    kernels.rows(matrix, ids) if experts else kernels._expanded(matrix)


def fused_ops(dtype, **others):
    """With stand-ins for what they read of a model."""
    return SimpleNamespace(
        _options=SimpleNamespace(dtype=dtype), _tensors={"norm": torch.empty(1)}, _epsilon=1e-6, **others
    )


def attention_and_rope(size, group, kind, dtype):
    x, pages = torch.empty(2, group * size), torch.empty(1, 2, 32, size, dtype=dtype)
    cache, integers = LayerCache(pages, pages), torch.zeros(4, 2, dtype=torch.int64)
    spec = SimpleNamespace(heads=group, kv_heads=1, head_size=size, scale=1, window=None, value_norm=group > 2)
    spec.soft_cap = 50 if kind == "capped" else None
    attention.attend(integers, integers, (integers, integers), x.view(2, group, size), cache, spec)
    ops = fused_ops(dtype, _inputs=SimpleNamespace(columns={(None, False): integers}), _rotations_for=lambda _: (x, x))
    FusedDecoderOps._fused_rope(ops, x, spec, ("norm" if kind == "normalised" else None,) * 2, (x, x, cache))
    FusedDecoderOps._fused_rope(ops, x, spec, ("norm", None), None)


def norms_and_gates(dtype):
    for size in HIDDEN_SIZES:
        x = torch.empty(2, size)
        FusedDecoderOps._fused_add_norm(fused_ops(dtype), x, x, "norm", "norm", 1)
    FusedDecoderOps._fused_add_norm(fused_ops(dtype), x, x, None, "norm", 1)
    FusedDecoderOps._fused_add_norm(fused_ops(dtype), x, x, "norm", None, 1)
    for activation in ("gelu_tanh", "gelu", "silu"):
        FusedDecoderOps._fused_gate(fused_ops(dtype), x, x, activation, dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capabilities", nargs="+", type=int, help="75 for a T4, 86 for an RTX 30, 90 for an H100")
    parser.add_argument("--formats", nargs="*", choices=BLOCK_FORMATS, default=BLOCK_FORMATS)
    parser.add_argument("--columns", nargs="+", type=int, default=[21504], help="the default is Gemma 3 27B's MLP")
    parser.add_argument("--float32", action="store_true", help="also on GPUs that have bfloat16")
    parser.add_argument("--experts", action="store_true", help="the matmuls of experts, and the embedding look-up")
    arguments = parser.parse_args()
    compile_instead_of_launching(gpu := SimpleNamespace())
    for gpu.capability in arguments.capabilities:
        number_type = torch.float32 if arguments.float32 or gpu.capability < 80 else torch.bfloat16
        for gpu.shape in product(arguments.formats, arguments.columns):
            packed_matmuls(*gpu.shape, number_type, arguments.experts)
        for gpu.shape in HEADS:
            attention_and_rope(*gpu.shape, number_type)
        gpu.shape = None
        norms_and_gates(number_type)
