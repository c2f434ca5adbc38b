"""transformers, as the reference that `verify` compares with."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.hf_config import read_spec
from gemmule.checkpoints.hf_vision import PROCESSOR_FILES
from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import UnsupportedError, missing_extra

_PROCESSORS = {"paligemma": "Siglip", "gemma3": "Gemma3", "idefics3": "Idefics3"}


def import_reference() -> tuple[Any, Any]:
    try:
        import peft  # noqa: F401
        import torch
        import transformers
    except ImportError as error:
        raise missing_extra("Comparing with transformers", "verify", error.name) from error
    return torch, transformers


class Reference:
    def __init__(self, checkpoint: Checkpoint, with_images: bool) -> None:
        """Raises UnsupportedError for files that transformers cannot read, or reads only in part."""
        self._torch, self._transformers = import_reference()
        self._checkpoint = checkpoint
        self._transformers.logging.set_verbosity_error()
        self._transformers.logging.disable_progress_bar()
        try:
            self._model = self._load(with_images)
            if checkpoint.adapter:
                import peft

                self._model = peft.PeftModel.from_pretrained(self._model, checkpoint.adapter).base_model.model
        except Exception as error:
            raise UnsupportedError(
                f"transformers cannot load {checkpoint.path}: {str(error).partition(chr(10))[0]} "
                "Compare with another file instead (--against)."
            ) from error

    def _load(self, with_images: bool) -> Any:
        checkpoint, transformers = self._checkpoint, self._transformers
        options = {"dtype": self._torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        options["experts_implementation"] = "eager"
        if checkpoint.format == "hf":
            kind = transformers.AutoModelForImageTextToText if checkpoint.images else transformers.AutoModelForCausalLM
            return kind.from_pretrained(checkpoint.path, use_safetensors=True, **options)
        if checkpoint.format != "gguf" or with_images or checkpoint.name.startswith(("pali", "gemma4")):
            raise ValueError("It reads folders, and GGUF for text models.")
        # An empty folder, so that no config.json or adapter that lies beside the file is picked up.
        with tempfile.TemporaryDirectory() as folder:
            file = str(checkpoint.path.absolute())
            config = transformers.AutoConfig.from_pretrained(folder, gguf_file=file)
            theirs = read_spec(Settings(checkpoint.path, config.to_dict()), checkpoint.family, has_head=False)
            if (theirs.layers, theirs.logit_cap) != (checkpoint.spec.layers, checkpoint.spec.logit_cap):
                raise ValueError("It takes its own defaults for some of the file's keys.")
            return transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file=file, **options)

    def run(
        self,
        tokens: Sequence[int],
        prompt_length: int,
        images: Sequence[Any],
        pan_and_scan: bool,
        image_tokens: int | None,
    ) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """Logits, and the image encoder's output. Negative tokens are image slots."""
        torch, model, spec = self._torch, self._model, self._checkpoint.spec
        ids, inputs, features = torch.tensor([tokens]), {}, None
        if images and self._checkpoint.family.name == "gemma4":
            return self._gemma4(ids, images, image_tokens)
        if spec.two_way and self._checkpoint.family.name != "gemma4":
            after_prefix = torch.arange(len(tokens))[None] >= prompt_length
            inputs["token_type_ids"] = (after_prefix if spec.two_way == "prefix" else ids < 0).long()
        with torch.inference_mode():
            if images:
                ids[ids < 0] = model.config.image_token_id
                inputs["pixel_values"] = self._pixels(images, pan_and_scan)
                encoded = model.get_image_features(inputs["pixel_values"]).pooler_output
                features = torch.cat(list(encoded)).reshape(-1, spec.hidden_size).numpy()
            return model(input_ids=ids, **inputs).logits[0].numpy(), features

    def _gemma4(
        self, ids: Any, images: Sequence[Any], budget: int | None
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """With the masks of `generate`: the unified model's own `forward` lets its global layers see ahead too."""
        torch, model, setup, vision = self._torch, self._model, self._checkpoint.images, self._checkpoint.spec.vision
        assert setup and vision
        # The unified model's processor needs torchvision. It gives what the other does for patches of its size.
        sizes = {"patch_size": vision.patch_side, "pooling_kernel_size": setup.token_pixels // vision.patch_side}
        processor = self._transformers.Gemma4ImageProcessorPil(max_soft_tokens=budget or setup.token_budget, **sizes)
        inputs = processor(list(images), return_tensors="pt", resample=setup.resample)
        pixels, slots = {name: inputs[name] for name in ("pixel_values", "image_position_ids")}, ids < 0
        ids[slots], shape = model.config.image_token_id, torch.zeros(*ids.shape, 1)
        with torch.inference_mode():
            masks = model.create_masks_for_generate(model.config, shape, None, None, None, slots.long())
            features = torch.cat(model.get_image_features(**pixels).pooler_output)
            return model(input_ids=ids, attention_mask=masks, **pixels).logits[0].numpy(), features.numpy()

    def _pixels(self, images: Sequence[Any], pan_and_scan: bool) -> Any:
        setup, vision = self._checkpoint.images, self._checkpoint.spec.vision
        assert setup and vision
        kind, side = getattr(self._transformers, f"{_PROCESSORS[setup.style]}ImageProcessorPil"), vision.image_size
        folders = [self._checkpoint.adapter, self._checkpoint.path]
        if saved := [each for each in folders if each and any((each / name).exists() for name in PROCESSOR_FILES)]:
            processor = kind.from_pretrained(saved[0])
        elif setup.style == "idefics3":
            processor = kind(size={"longest_edge": setup.longest_edge}, max_image_size={"longest_edge": side})
        else:
            processor = kind(size={"height": side, "width": side})
        options: dict[str, Any] = {"do_pan_and_scan": pan_and_scan} if setup.style == "gemma3" else {}
        if pan_and_scan:
            options |= {
                "pan_and_scan_min_crop_size": setup.min_crop_size,
                "pan_and_scan_max_num_crops": setup.max_crops,
                "pan_and_scan_min_ratio_to_activate": setup.min_crop_ratio,
            }
        return processor([list(images)], return_tensors="pt", **options)["pixel_values"]
