"""transformers, as the reference that `verify` compares with. It reads the files by itself."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.errors import UnsupportedError


def import_reference() -> tuple[Any, Any]:
    try:
        import accelerate  # type: ignore[import-untyped,import-not-found,unused-ignore]  # noqa: F401
        import torch
        import transformers
    except ImportError as error:
        raise UnsupportedError(
            f"Comparing with transformers needs the verify extra ({error.name} is missing). "
            'In gemmule\'s clone, run: pip install ".[verify]"'
        ) from error
    return torch, transformers


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._torch, transformers = import_reference()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"dtype": self._torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
        loader = transformers.AutoModelForCausalLM.from_pretrained
        try:
            if checkpoint.format == "hf":
                self._model = loader(checkpoint.path, use_safetensors=True, **options)
            else:
                # An empty folder, so that no config.json or adapter that lies beside the file is picked up.
                with tempfile.TemporaryDirectory() as folder:
                    self._model = loader(Path(folder), gguf_file=str(checkpoint.path.absolute()), **options)
        except Exception as error:
            raise UnsupportedError(
                f"transformers cannot load {checkpoint.path}: {str(error).partition(chr(10))[0]} "
                "Compare with another file instead (--against)."
            ) from error

    def logits(self, tokens: list[int]) -> NDArray[np.float32]:
        with self._torch.inference_mode():
            return np.asarray(self._model(self._torch.tensor([tokens])).logits[0].numpy(), np.float32)
