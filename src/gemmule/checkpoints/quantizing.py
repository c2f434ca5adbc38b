"""What `quantize` does to each weight, and merging a LoRA into its base."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.recoding import Recoder
from gemmule.codecs.tensor import Tensor
from gemmule.core.spec import LORA_DOWN, LORA_UP, VISION, is_table

_SENSITIVE = (LORA_DOWN, LORA_UP, VISION + "patches", VISION + "positions", ".router")
_FUSED_WITH = {"key": "query", "value": "query", "up": "gate"}


def chosen_formats(tensors: Mapping[str, Tensor], quantize: str | None) -> dict[str, str]:
    """The new format of each matrix that gets one.

    Small, sensitive matrices stay as they are, and the image encoder keeps eight bits. SFP is for the decoder's layers
    alone, as in gemma.cpp.
    """
    formats = {}
    for name, tensor in tensors.items():
        if quantize is None or len(tensor.shape) != 2 or name.endswith(_SENSITIVE):
            continue
        if quantize != "sfp" or name.startswith("layers."):
            formats[name] = "q8_0" if quantize == "q4_0" and name.startswith(VISION) else quantize
        elif tensor.format.name == "f32":
            formats[name] = "bf16"
    return formats


def with_sfp(tensors: Mapping[str, Tensor], formats: Mapping[str, str], recoder: Recoder) -> dict[str, Tensor]:
    """Converts those chosen for SFP. Matrices that gemma.cpp fuses share a scale, as they do there."""
    groups = defaultdict(list)
    for name in (name for name, chosen in formats.items() if chosen == "sfp"):
        layer, _, part = name.rpartition(".")
        groups[layer, _FUSED_WITH.get(part, part)].append(name)
    converted = dict(tensors)
    for names in groups.values():
        converted |= zip(names, recoder.to_sfp([tensors[name] for name in names]), strict=True)
    return converted


def quantized(checkpoint: Checkpoint, quantize: str | None, recoder: Recoder) -> Checkpoint:
    """As it is after loading. Rows that are no whole number of blocks stay as they are, to be padded then."""
    formats = chosen_formats(checkpoint.tensors, quantize)
    tensors = with_sfp(checkpoint.tensors, formats, recoder)
    done: dict[int, Tensor] = {}  # so that a tied head stays tied
    for name, chosen in formats.items():
        if chosen != "sfp" and tensors[name].shape[-1] % FORMATS[chosen].block_values == 0:
            tensors[name] = done.setdefault(id(checkpoint.tensors[name]), recoder.to(tensors[name], chosen))
    return replace(checkpoint, tensors=tensors)


def merged(checkpoint: Checkpoint, recoder: Recoder) -> Checkpoint:
    """Plain weights: each LoRA added to its matrix, in float32, and a head that repeats the table left out."""
    stored = checkpoint.without_duplicate_head().tensors
    tensors = {name: tensor for name, tensor in stored.items() if LORA_DOWN not in name and LORA_UP not in name}
    for name in list(tensors):
        down = stored.get(name + LORA_DOWN)
        if down:
            tensors[name] = _sum(tensors[name], down, stored[name + LORA_UP], is_table(name), recoder)
        extra = stored.get(f"{name}{LORA_UP}.bias")
        if extra:
            tensors[f"{name}.bias"] = _vector_sum(extra, tensors.get(f"{name}.bias"))
    if tensors.get("head") is tensors["embedding"]:
        del tensors["head"]
    return replace(checkpoint, spec=replace(checkpoint.spec, tied_head="head" not in tensors), tensors=tensors)


def _vector_sum(vector: Tensor, other: Tensor | None) -> Tensor:
    return Tensor.computed(vector.shape, lambda: vector.values() + other.values(), other.origin) if other else vector


def _sum(base: Tensor, down: Tensor, up: Tensor, as_table: bool, recoder: Recoder) -> Tensor:
    def rows(start: int, stop: int) -> NDArray[np.uint8]:
        left, right = (down, up.transposed()) if as_table else (up, down)
        total = left.part(start, stop).values() @ right.values()
        total += recoder.floats(base, start, stop)
        return total.view(np.uint8)

    return base.with_rows(FORMATS["f32"], rows)
