"""PEFT adapters: low-rank updates that run beside a base's matrices, and whole modules that replace its own."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gemmule.checkpoints import hf_names
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.files import WeightFile, damaged
from gemmule.checkpoints.gemma4.layers import unused_weights
from gemmule.checkpoints.safetensors_file import read_safetensors
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import LAYER_TABLE, LORA_DOWN, LORA_UP, is_table

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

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
_MERGE = "Merge the adapter into its base with PEFT's merge_and_unload()."


@dataclass(frozen=True)
class Adapter:
    config: Settings
    file: WeightFile

    @staticmethod
    def open(file: WeightFile) -> "Adapter":
        config = Settings.read(file.path.with_name(CONFIG_FILE))
        if (kind := config.get("peft_type", str) or "LORA") != "LORA":
            raise config.unsupported(f"the adapter type {kind}", _MERGE)
        for key in _VARIANTS:
            if config.values.get(key):
                raise config.unsupported(key, _MERGE)
        if str(start := config.values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
            raise config.unsupported(f"init_lora_weights={start!r}, which changes the base too,", _MERGE)
        return Adapter(config, file)

    @property
    def folder(self) -> Path:
        return self.file.path.parent

    @property
    def base(self) -> str | None:
        return self.config.get("base_model_name_or_path", str) or None

    def apply(self, base: Checkpoint) -> Checkpoint:
        factors: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        whole: dict[str, Tensor] = {}
        for key, tensor in read_safetensors(self.file, skip=hf_names.HARMLESS).items():
            if match := _FACTOR.fullmatch(key):
                factors[match[1].removeprefix("base_model.model.")][match[2] + (match[3] or "")] = tensor.flattened()
            else:
                whole[hf_names.usual_spelling(_WRAPPED.sub("", key))] = tensor

        # Without a tie, the table and the head can each be adapted. One tensor under both names is loaded once.
        tensors = {**base.tensors, "head": base.tensors.get("head", base.tensors["embedding"])}
        ours = {hf_names.stored_name(name, base.spec, base.family): name for name in tensors}
        replaced = {self._own(base, ours, key): hf_names.as_loaded(key, t, base.family) for key, t in whole.items()}
        if base.spec.tied_head and "embedding" in replaced and not self._trained_apart("embed_tokens"):
            replaced.setdefault("head", replaced["embedding"])
        spec = replace(base.spec, tied_head=False, vocabulary_size=(tensors | replaced)["embedding"].shape[0])
        shapes, tensors = spec.weight_shapes(), tensors | replaced
        for name, shape in shapes.items():
            if tensors[name].shape != shape:
                raise self._foreign(base, f"its {name} has shape {list(tensors[name].shape)}, not {list(shape)}")

        unused = {hf_names.stored_name(name, spec, base.family) for name in unused_weights(spec)}
        for module, parts in factors.items():
            if hf_names.usual_spelling(f"{module}.weight") in unused:
                continue
            name = self._own(base, ours, hf_names.usual_spelling(f"{module}.weight"))
            tensors |= self._low_rank(base, module, name, shapes[name], parts)
        return replace(base, spec=spec, tensors=tensors, adapter=self.folder)

    def _trained_apart(self, module: str) -> bool:
        saved = self.config.get("modules_to_save", list) or []
        return any(str(name).endswith(module) for name in saved) and not self.config.values.get("ensure_weight_tying")

    def _own(self, base: Checkpoint, ours: Mapping[str, str], key: str) -> str:
        if key not in ours:
            lacks = " (its image encoder needs --mmproj)" * (
                key.startswith(hf_names.VISION_PREFIXES) and not base.images
            )
            raise self._foreign(base, f"it changes {key}, which that model lacks{lacks}")
        return ours[key]

    def _low_rank(
        self, base: Checkpoint, module: str, name: str, shape: tuple[int, ...], parts: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        if "A" not in parts or "B" not in parts or not all(parts["A"].shape):
            raise damaged(self.file.path, f"{module} lacks one of its two factors")
        if name == LAYER_TABLE:
            raise self.config.unsupported("a LoRA on the per-layer embeddings", _MERGE)
        down, up, rank = parts["A"], parts["B"], parts["A"].shape[0]
        inputs, outputs = (shape[0], shape[-1]) if is_table(name) else (shape[-1], shape[0])
        if len(shape) != 2 or down.shape != (rank, inputs) or up.shape != (outputs, rank):
            sizes = f"{list(up.shape)} and {list(down.shape)}"
            raise self._foreign(base, f"the factors of {module} have shapes {sizes}, for a weight of {list(shape)}")
        scale = np.float32(self._alpha(module) / (math.sqrt(rank) if self.config.get("use_rslora", bool) else rank))

        def scaled(tensor: Tensor) -> Tensor:
            return Tensor.computed(tensor.shape, lambda: tensor.values() * scale, tensor.origin)

        update = {name + LORA_DOWN: down.transposed() if is_table(name) else down, name + LORA_UP: scaled(up)}
        if bias := parts.get("B.bias"):
            if bias.shape != (outputs,):
                raise damaged(self.file.path, f"the bias of {module} has shape {list(bias.shape)}")
            update[f"{name}{LORA_UP}.bias"] = scaled(bias)
        return update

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

    def _foreign(self, base: Checkpoint, cause: str) -> ModelFileError:
        cure = (
            f"Use it with {self.base}, its own base." if self.base else "Use it with the base that it was trained on."
        )
        return ModelFileError(f"The adapter {self.folder} was not made for {base.path}: {cause}. {cure}")
