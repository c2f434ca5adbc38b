"""The adapters that mlx-lm trains: LoRA, DoRA, or some layers in full."""

import re

from gemmule.codecs.tensor import Tensor
from gemmule.formats.adapter import Adapter, Factors, by_module
from gemmule.formats.hf.names import UNREAD, usual_spelling
from gemmule.formats.hf.safetensors import read_safetensors, require_floats

_PART = re.compile(r"(.+)\.(lora_a|lora_b|m)")


class MlxAdapter(Adapter):
    merge_cure = "Merge the adapter into its base with `mlx_lm.fuse`."

    @property
    def base(self) -> str | None:
        return self.config.get("model", str) or None

    def read(self) -> tuple[dict[str, Factors], dict[str, Tensor]]:
        tensors = read_safetensors(self.file, skip=UNREAD)
        require_floats(self.file.path, tensors)
        parts, others = by_module(tensors, _PART)
        replacements = {usual_spelling(key): tensor for key, tensor in others.items()}
        updates = {usual_spelling(f"{module}.weight"): self._factors(module, own) for module, own in parts.items()}
        return updates, replacements

    def _factors(self, module: str, parts: dict[str, Tensor]) -> Factors:
        if "embed_tokens" in module:  # unlike PEFT's, it changes a tied head too
            raise self.config.unsupported(f"mlx-lm's LoRA on {module}", self.merge_cure)
        down, up = self._pair(module, parts.get("lora_a"), parts.get("lora_b"))
        scale = self.config.section("lora_parameters").number("scale")
        return Factors(module, down.transposed(), up.transposed(), scale, magnitude=parts.get("m"))
