"""Every kernel, compiled for every target whether or not this CPU runs it."""

import inspect
import io
import re

import pytest
from elftools.elf.elffile import ELFFile

from gemmule.backends.cpu import compiler as compiling
from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels import activations, attention, matmul, packing, patches, rope, rows
from gemmule.backends.cpu.kernels.kernel import Kernel
from gemmule.backends.cpu.kernels.kv_page import Heads
from gemmule.backends.cpu.kernels.layouts import LAYOUTS, IntegerLayout
from gemmule.backends.cpu.kernels.walk import Entry
from gemmule.backends.cpu.targets import TARGETS

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
HEADS = (Heads(8, 4, 256, half_cache=True), Heads(3, 1, 14, half_cache=True), Heads(2, 2, 72, half_cache=False))
KERNELS = [
    *map(Kernel.of, (rows.gather, rows.rms_norm, rows.add, rows.soft_cap, rows.exponentiate, patches.layer_norm)),
    *(Kernel.of(activations.quantize, record=activations.Record(*kind)) for kind in ((1, 0), (2, 32))),
    *(Kernel.of(rows.activate, activation=name, gated=True) for name in ("silu", "gelu", "gelu_tanh")),
    *(Kernel.of(body, layout=x) for body in (packing.pack, rows.embed, matmul.float_matmul) for x in LAYOUTS.values()),
    *(Kernel.of(matmul.integer_matmul, layout=x) for x in LAYOUTS.values() if isinstance(x, IntegerLayout)),
    *(Kernel.of(packing.convert, old=LAYOUTS["f16"], new=LAYOUTS[new]) for new in packing.ENCODERS),
    *(Kernel.of(patches.merge_patches, average=average) for average in (True, False)),
    *(Kernel.of(packing.unpack, layout=LAYOUTS[name]) for name in packing.ENCODERS),
    *(Kernel.of(rope.rotations, size=heads.size) for heads in HEADS),
    *(Kernel.of(rope.rotate_and_cache, heads=heads, normalise=True, turn=True) for heads in HEADS),
    *(Kernel.of(attention.attend, heads=heads, capped=True) for heads in HEADS),
    *(Kernel.of(attention.finish_attention, heads=heads) for heads in HEADS),
]


def test_the_list_has_every_kernel():
    defined = {
        function
        for module in (activations, attention, matmul, packing, patches, rope, rows)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith("_") and "worker" in inspect.signature(function).parameters
    }
    assert defined == {kernel.body for kernel in KERNELS}


def stack_frame(elf):
    """The largest constant that the code subtracts from rsp."""
    code = b"".join(section.data() for section in elf.iter_sections() if "text" in section.name)
    return max((int.from_bytes(size, "little") for size in re.findall(b"\x48\x81\xec(....)", code, re.S)), default=0)


@pytest.mark.parametrize(("name", "triple"), [*((name, X86) for name in TARGETS), ("generic", ARM)])
def test_kernels_import_no_symbol_and_keep_small_frames(name, triple):
    compiler = Compiler(TARGETS[name], checked=False)
    for kernel in (*KERNELS, Entry(leads=True), Entry(leads=False)):
        elf = ELFFile(io.BytesIO(compiler.object_code(kernel, "kernel", triple)))
        symbols = elf.get_section_by_name(".symtab").iter_symbols()
        imports = {symbol.name for symbol in symbols if symbol["st_shndx"] == "SHN_UNDEF"}
        assert imports <= {"", "_GLOBAL_OFFSET_TABLE_"}, kernel
        assert triple == ARM or stack_frame(elf) < 4096, kernel


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("avx2", r"vpmaddubsw\s.*ymm"),
        ("avx2vnni", r"\{vex\}\s+vpdpbusd\s.*ymm"),
        ("avx512", r"vpmaddubsw\s.*zmm"),
        ("avx512vnni", r"vpdpbusd\s.*zmm"),
    ],
)
def test_integer_matmul_uses_the_targets_dot_product(name, instruction):
    machine = compiling._machine(X86, TARGETS[name].features)
    kernel = Kernel.of(matmul.integer_matmul, layout=LAYOUTS["q4_0"])
    assert re.search(instruction, machine.emit_assembly(Compiler(TARGETS[name], False).optimised(kernel, "k", machine)))
