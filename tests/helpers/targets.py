"""Every target, on any CPU.

Where the CPU lacks a target's instructions, the target's own code still runs, with each x86 intrinsic replaced by plain
arithmetic that follows Intel's definition of it, saturation included.
"""

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.lang import I8, I16, I32, U8, const, maximum, minimum, select
from gemmule.backends.cpu.targets import TARGETS, Target, runnable_targets


def _sum_of_neighbours(products, count):
    parts = [products.shuffle(range(first, products.lanes, count)) for first in range(count)]
    return sum(parts[1:], parts[0])


class _Emulation:
    features = runnable_targets()[0].features
    fma, pause, pin, from_half, to_half = Target.fma, Target.pause, Target.pin, Target.from_half, Target.to_half

    def _instruction(self, name, result_bits, a, b):
        if name in ("pmadd.ub.sw", "pmaddubs.w"):
            sums = _sum_of_neighbours(a.view(U8).to(I32) * b.to(I32), 2)
            return minimum(maximum(sums, -32768), 32767).to(I16)
        if name in ("pmadd.wd", "pmaddw.d"):
            return _sum_of_neighbours(a.to(I32) * b.to(I32), 2)
        if name == "psign.b":
            return select(b < 0, -a, select(b.equals(0), 0, a))
        assert name == "pshuf.b"
        result = const(0, I8, a.lanes)
        for index in range(16):
            entry = a.shuffle([lane // 16 * 16 + index for lane in range(a.lanes)])
            result = select((b & -113).equals(index), entry, result)
        return result

    def byte_dot(self, codes, x, total):
        return total + _sum_of_neighbours(codes.view(U8).to(I32) * x.view(I8).to(I32), 4)


def _runnable(target):
    if target in runnable_targets():
        return target
    return type("Emulated", (_Emulation, type(target)), {"name": f"{target.name}-emulated"})()


COMPILERS = {target.name: Compiler(target, checked=True) for target in map(_runnable, TARGETS.values())}
