"""A checkpoint with an adapter. Its low-rank updates run beside the base's matrices."""

from dataclasses import replace

import numpy as np

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.files import damaged
from gemmule.core.spec import LAYER_TABLE, LORA_DOWN, LORA_UP, Shape, is_table
from gemmule.formats.hf.adapter import MERGE, Adapter, Factors
from gemmule.formats.hf.names import TOWER_PREFIXES


def adapted(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    updates, replacements = adapter.read()
    weights = base.family.weights
    # Without a tie, the table and the head can each be adapted. One tensor under both names is loaded once.
    tensors = {**base.tensors, "head": base.tensors.get("head", base.tensors["embedding"])}
    ours = {weights.stored(name, "hf").name: name for name in tensors}

    def own(key: str) -> str:
        if key in ours:
            return ours[key]
        needs_mmproj = key.startswith(TOWER_PREFIXES) and not base.images
        hint = " (its image encoder needs --mmproj)" if needs_mmproj else ""
        raise _foreign(base, adapter, f"it changes {key}, which that model lacks{hint}")

    replaced = {}
    for key, tensor in replacements.items():
        replaced[own(key)] = weights.stored(own(key), "hf").load(tensor, base.spec)
    if base.spec.tied_head and "embedding" in replaced and not adapter.unties_embedding:
        replaced.setdefault("head", replaced["embedding"])
    tensors |= replaced
    spec = replace(base.spec, tied_head=False, vocabulary_size=tensors["embedding"].shape[0])
    shapes = spec.weight_shapes()
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise _foreign(base, adapter, f"its {name} has shape {list(tensors[name].shape)}, not {list(shape)}")

    spare = weights.spare("hf", spec)
    for key, factors in updates.items():
        if key not in spare:
            tensors |= _low_rank(base, adapter, own(key), shapes[own(key)], factors)
    return replace(base, spec=spec, tensors=tensors, adapter=adapter.folder)


def _low_rank(base: Checkpoint, adapter: Adapter, name: str, shape: Shape, factors: Factors) -> dict[str, Tensor]:
    if name == LAYER_TABLE:
        raise adapter.config.unsupported("a LoRA on the per-layer embeddings", MERGE)
    down = factors.down
    up = factors.up
    rank = down.shape[0]
    inputs, outputs = (shape[0], shape[-1]) if is_table(name) else (shape[-1], shape[0])
    if len(shape) != 2 or down.shape != (rank, inputs) or up.shape != (outputs, rank):
        sizes = f"{list(up.shape)} and {list(down.shape)}"
        cause = f"the factors of {factors.module} have shapes {sizes}, for a weight of {list(shape)}"
        raise _foreign(base, adapter, cause)

    def scaled(tensor: Tensor) -> Tensor:
        return Tensor.computed(tensor.shape, lambda: tensor.values() * np.float32(factors.scale), tensor.origin)

    update = {name + LORA_DOWN: down.transposed() if is_table(name) else down, name + LORA_UP: scaled(up)}
    if factors.bias:
        if factors.bias.shape != (outputs,):
            raise damaged(adapter.file.path, f"the bias of {factors.module} has shape {list(factors.bias.shape)}")
        update[f"{name}{LORA_UP}.bias"] = scaled(factors.bias)
    return update


def _foreign(base: Checkpoint, adapter: Adapter, cause: str) -> ModelFileError:
    cure = f"{adapter.base}, its own base" if adapter.base else "the base that it was trained on"
    return ModelFileError(f"The adapter {adapter.folder} was not made for {base.path}: {cause}. Use it with {cure}.")
