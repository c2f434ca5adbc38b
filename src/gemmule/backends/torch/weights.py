"""Weights as PyTorch tensors."""

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence

import torch

from gemmule.backends.tables import loaded_names
from gemmule.backends.torch.place import Place
from gemmule.codecs.recoding import Recoder
from gemmule.codecs.tensor import Tensor
from gemmule.core.spec import LAYER_TABLE, tower_of

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def _dtype(name: str, tensor: Tensor, place: Place) -> torch.dtype:
    """Rounding a router's input would change its choices."""
    return torch.float32 if len(tensor.shape) == 1 or name.endswith(".router") else place.dtype


def loaded_bytes(tensors: Mapping[str, Tensor], place: Place) -> dict[str, int]:
    names = loaded_names(tensors)
    return {name: math.prod(tensors[name].shape) * _dtype(name, tensors[name], place).itemsize for name in names}


class Weights:
    def __init__(
        self, stored: Mapping[str, Tensor], formats: Mapping[str, str], place: Place, recoder: Recoder
    ) -> None:
        self.stored, self._formats, self._place, self._recoder = stored, formats, place, recoder
        self.tensors: MutableMapping[str, torch.Tensor] = {}
        self.numbers: MutableMapping[str, float] = {}  # on the host, so that using one waits for nothing
        self._loaded: set[str] = set()
        self._joined: dict[tuple[str, ...], torch.Tensor] = {}

    def load(self, tower: str | None = None) -> None:
        """The decoder's, or those of VISION or SOUND."""
        loaded: dict[int, torch.Tensor] = {}
        for name, tensor in self.stored.items():
            if tower_of(name) == tower and name != LAYER_TABLE and name not in self._loaded:
                self.tensors[name] = loaded[id(tensor)] if id(tensor) in loaded else self._load(name, tensor)
                loaded[id(tensor)] = self.tensors[name]
                self._loaded.add(name)
                if tensor.shape == (1,):
                    self.numbers[name] = float(tensor.values()[0])

    def joined(self, names: Sequence[str]) -> torch.Tensor:
        """Matrices one below another, for a single matmul. They become views of the result."""
        key = tuple(names)
        if key not in self._joined:
            parts = [self.tensors[name] for name in names]
            self._joined[key] = torch.cat(parts)
            self.tensors.update(zip(names, self._joined[key].split([len(part) for part in parts]), strict=True))
        return self._joined[key]

    def _load(self, name: str, tensor: Tensor) -> torch.Tensor:
        if len(tensor.shape) == 1:
            return self._place.put(tensor.values())
        chosen = self._formats.get(name, "sfp")
        if chosen != "sfp" and (chosen in _FLOATS or tensor.shape[-1] % 32 == 0):
            tensor = self._recoder.to(tensor, chosen)
        if tensor.format.name not in _FLOATS or tensor.scale != 1:
            tensor = self._recoder.to(tensor, "f32")
        out = torch.empty(tensor.shape, dtype=_dtype(name, tensor, self._place), device=self._place.device)
        for row, slab in tensor.slabs():
            out[row : row + len(slab)] = self._place.put(slab).view(_FLOATS[tensor.format.name])
        return out


class AdaptedWeights(Weights):
    """An adapter's tensors, over those of its base."""

    def __init__(self, base: Weights, stored: Mapping[str, Tensor], formats: Mapping[str, str]) -> None:
        super().__init__(stored, formats, base._place, base._recoder)
        self._base = base
        untied = {"head": base.tensors.get("head", base.tensors["embedding"])}
        self.tensors = ChainMap({}, base.tensors, untied)
        self.numbers = ChainMap({}, base.numbers)

    def load(self, tower: str | None = None) -> None:
        self._base.load(tower)
        super().load(tower)

    def joined(self, names: Sequence[str]) -> torch.Tensor:
        return self._base.joined(names) if self.stored.keys().isdisjoint(names) else super().joined(names)
