"""Experts that a folder stores one by one, as quantizers do that know only linear layers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from gemmule.codecs.tensor import Tensor, stacked
from gemmule.core.errors import UnsupportedError
from gemmule.formats.hf.packed.module import CURE

_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})(\.\w+)\.weight")
_OF_EXPERTS = re.compile(r"(.+\.layers\.\d+)\.(\w+\.)?experts\.")


def name_of_all(name: str) -> str:
    """For one expert's matrix, the name of the tensor that holds every expert's. Any other name stays."""
    match = _ONE_EXPERT.fullmatch(name)
    return match[1] + match[3] if match else name


def with_experts_stacked(tensors: Mapping[str, Tensor], wanted: Mapping[str, int], path: Path) -> dict[str, Tensor]:
    result = dict(tensors)
    numbered: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    lacking = wanted.keys() - tensors.keys()
    for name in tensors:
        match = _ONE_EXPERT.fullmatch(name)
        if match and name_of_all(name) in lacking:
            numbered[name_of_all(name)][int(match[2])] = result.pop(name)
    for name, by_number in numbered.items():
        parts = [by_number[number] for number in sorted(by_number)]
        if len({(part.format, part.shape) for part in parts}) > 1 or len(parts[0].shape) != 2:
            raise unsupported_experts(path, name, "they differ in type or shape")
        if max(by_number) == len(parts) - 1:  # else the tensor is reported as missing
            result[name] = stacked(parts).reshaped(len(parts), *parts[0].shape)
    _refuse_other_layouts(result, wanted, path)
    return result


def _refuse_other_layouts(tensors: Mapping[str, Tensor], wanted: Mapping[str, int], path: Path) -> None:
    """A layer that lacks its experts, but has others under unknown names, is not damaged."""
    lacking = {match[1] for match in map(_OF_EXPERTS.match, wanted.keys() - tensors.keys()) if match}
    for name in sorted(tensors.keys() - wanted.keys()):
        match = _OF_EXPERTS.match(name)
        if match and match[1] in lacking:
            raise unsupported_experts(path, name, "their names or their packing are unknown")


def unsupported_experts(path: Path, name: str, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{path}: the layout of the experts in {name} is not supported: {cause}. {CURE}")
