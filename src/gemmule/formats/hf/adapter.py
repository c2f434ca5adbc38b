"""PEFT adapters: low-rank factors for a base's matrices, and whole modules that replace its own."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.file_names import ADAPTER_CONFIG
from gemmule.core.files import WeightFile, damaged
from gemmule.core.settings import Settings
from gemmule.formats.hf.names import HARMLESS, usual_spelling
from gemmule.formats.hf.safetensors import read_safetensors

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight|(\.bias))?")
_WRAPPED = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "arrow_config",
    "kasa_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
MERGE = "Merge the adapter into its base with PEFT's merge_and_unload()."


@dataclass(frozen=True)
class Factors:
    """The update of one matrix: scale · up · down."""

    module: str  # as the adapter names it
    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float


@dataclass(frozen=True)
class Adapter:
    config: Settings
    file: WeightFile

    @staticmethod
    def open(file: WeightFile) -> "Adapter":
        path = file.path.with_name(ADAPTER_CONFIG)
        if not path.exists():
            raise ModelFileError(f"{path.parent} has no {ADAPTER_CONFIG}. Name the folder of a PEFT adapter.")
        config = Settings.read(path)
        kind = config.get("peft_type", str) or "LORA"
        if kind != "LORA":
            raise config.unsupported(f"the adapter type {kind}", MERGE)
        for key in _VARIANTS:
            if config.values.get(key):
                raise config.unsupported(key, MERGE)
        start = config.values.get("init_lora_weights")
        if str(start).lower().startswith(_CHANGES_THE_BASE):
            raise config.unsupported(f"init_lora_weights={start!r}, which changes the base too,", MERGE)
        return Adapter(config, file)

    @property
    def folder(self) -> Path:
        return self.file.path.parent

    @property
    def base(self) -> str | None:
        return self.config.get("base_model_name_or_path", str) or None

    @property
    def unties_embedding(self) -> bool:
        """Whether the embedding table was trained apart from a head that was tied to it."""
        saved = self.config.get("modules_to_save", list) or []
        is_saved = any(str(name).endswith("embed_tokens") for name in saved)
        return is_saved and not self.config.values.get("ensure_weight_tying")

    def read(self) -> tuple[dict[str, Factors], dict[str, Tensor]]:
        """The updates and the replacements, by the usual spelling of the weight that each changes."""
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        replacements = {}
        for key, tensor in read_safetensors(self.file, skip=HARMLESS).items():
            match = _FACTOR.fullmatch(key)
            if match:
                module, factor, bias = match.groups("")
                parts[module.removeprefix("base_model.model.")][factor + bias] = tensor.flattened()
            else:
                replacements[usual_spelling(_WRAPPED.sub("", key))] = tensor
        updates = {usual_spelling(f"{module}.weight"): self._factors(module, own) for module, own in parts.items()}
        return updates, replacements

    def _factors(self, module: str, parts: dict[str, Tensor]) -> Factors:
        if "A" not in parts or "B" not in parts or not all(parts["A"].shape):
            raise damaged(self.file.path, f"{module} lacks one of its two factors")
        rank = parts["A"].shape[0]
        divisor = math.sqrt(rank) if self.config.get("use_rslora", bool) else rank
        return Factors(module, parts["A"], parts["B"], parts.get("B.bias"), self._alpha(module) / divisor)

    def _alpha(self, module: str) -> float:
        """A pattern is a regular expression for the end of a module's name. The first that matches wins."""
        patterns = self.config.section("alpha_pattern")
        for pattern in patterns.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return patterns.optional_number(pattern) or 0.0
            except re.error as error:
                raise damaged(patterns.path, f"the alpha pattern {pattern!r} is no regular expression") from error
        return self.config.with_defaults({"lora_alpha": 8}).optional_number("lora_alpha") or 0.0
