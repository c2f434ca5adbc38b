"""The instruction sets that kernels are generated for, and the choice among them."""

import os
from functools import cache

import llvmlite.binding as llvm

from gemmule.backends.cpu.targets import amx
from gemmule.backends.cpu.targets.arm import Neon, NeonI8mm, arm_features
from gemmule.backends.cpu.targets.generic import Target
from gemmule.backends.cpu.targets.x86 import Amx, Avx2, Avx2Vnni, Avx512, Avx512Bf16, Avx512Bf16Amd, Avx512Vnni
from gemmule.core.errors import OptionError

__all__ = ["TARGETS", "Target", "choose_target", "runnable_targets"]

_BEST_FIRST = (Amx, Avx512Bf16Amd, Avx512Bf16, Avx512Vnni, Avx512, Avx2Vnni, Avx2, NeonI8mm, Neon, Target)
TARGETS = {target.name: target() for target in _BEST_FIRST}


@cache
def runnable_targets() -> tuple[Target, ...]:
    """The default comes first."""
    present = arm_features() or _features_by_llvm()
    if present.issuperset(amx.FEATURES) and not amx.is_permitted():
        present -= {*amx.FEATURES}
    runnable = [target for target in TARGETS.values() if present.issuperset(target.features)]
    return tuple(sorted(runnable, key=lambda target: not (target.is_default and present >= set(target.default_with))))


def _features_by_llvm() -> set[str]:
    try:
        return {feature for feature, on in llvm.get_host_cpu_features().items() if on}
    except RuntimeError:  # it cannot list them on every system
        return set()


def choose_target() -> Target:
    """The target that GEMMULE_TARGET names, or else the best that this CPU runs."""
    runnable = runnable_targets()
    name = os.environ.get("GEMMULE_TARGET", "").strip().lower()
    if not name:
        return runnable[0]
    target = TARGETS.get(name.replace("-", "").replace("_", ""))
    if target is None or target not in runnable:
        cause = "this CPU lacks those instructions" if target else "there is no such target"
        choices = ", ".join(choice.name for choice in runnable)
        raise OptionError(f"GEMMULE_TARGET={name}: {cause}. Unset it, or use one of: {choices}.")
    return target
