"""Merging an adapter into its base."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.recoding import Recoder
from gemmule.codecs.tensor import Tensor
from gemmule.core.spec import LORA_DOWN, LORA_UP, is_table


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
