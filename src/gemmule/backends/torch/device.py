"""A PyTorch device, as a `Device`."""

import logging
import os
from collections.abc import Mapping

import torch

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.converter import recoder
from gemmule.backends.cpu.targets import choose_target
from gemmule.backends.device import StoredWeights
from gemmule.backends.paging import page_bytes
from gemmule.backends.torch.attention import WORKING_BYTES
from gemmule.backends.torch.backend import TorchBackend
from gemmule.backends.torch.decoder_ops import PROMPT_ROWS
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.weights import Weights, loaded_bytes
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import UnsupportedError
from gemmule.core.step import STEP_TOKENS, Capacity
from gemmule.nn.network import Network
from gemmule.resources.machine import available_memory
from gemmule.spec import ModelSpec

CUDA_STEP_TOKENS = 2048  # launching a step's kernels takes as long as a thousand tokens do


class TorchDevice:
    def __init__(self, name: str, exact: bool) -> None:
        device = _present(torch.device(name))
        self._options = TensorOptions(device, torch.float32 if exact or not has_bfloat16(device) else torch.bfloat16)
        self.step_tokens = CUDA_STEP_TOKENS if device.type == "cuda" else STEP_TOKENS
        self.cure = "Use --quantize q4_0 or a smaller model, or free memory."
        self._triton = os.environ.get("GEMMULE_TRITON", "").strip().lower() or "1"
        if self._triton not in ("1", "attention", "0"):
            raise UnsupportedError(f"GEMMULE_TRITON is {self._triton!r}. Set it to 1, attention or 0, or unset it.")

    def available_memory(self) -> int:
        device = self._options.device
        if device.type == "cuda":  # what PyTorch holds and does not use is free too
            held = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            return int(torch.cuda.mem_get_info(device)[0] + held)
        if device.type == "mps":
            return min(
                available_memory(), int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
            )
        return available_memory()

    def weight_bytes(self, tensors: Mapping[str, Tensor], formats: Mapping[str, str]) -> dict[str, int]:
        return loaded_bytes(tensors, formats, self._options)

    def page_bytes(self, spec: ModelSpec) -> dict[int | None, int]:
        return page_bytes(spec, self._options.dtype.itemsize)

    def working_bytes(self, spec: ModelSpec) -> int:
        """A step's widest rows, some copies of its logits, and the slices of attention and of weights."""
        widest = max(layer.mlp_size for layer in spec.layers) + 2 * spec.hidden_size
        in_graphs = 2 * PROMPT_ROWS if self._options.device.type == "cuda" else 0  # which keep memory of their own
        return 4 * (4 * (self.step_tokens + in_graphs) * widest + 4 * 64 * spec.vocabulary_size) + 4 * WORKING_BYTES

    def start(self, network: Network, weights: StoredWeights, capacity: Capacity, threads: int) -> TorchBackend:
        tensors, formats = weights
        if "sfp" in formats.values():
            logging.getLogger("gemmule").warning("PyTorch expands SFP, so it saves no memory. Use --quantize q8_0.")
        if self._options.device.type == "cpu":
            torch.set_num_threads(threads)
        loaded = Weights(tensors, formats, self._options, recoder(Compiler.from_environment(), threads))
        backend = TorchBackend.start(network, loaded, capacity)
        if loaded.options.device.type == "cuda" and self._triton != "0":
            backend.start_triton(attention_only=self._triton == "attention")
        return backend


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.get_device_capability(device)[0] >= 8)
    return bool(torch.backends.mps.is_macos_or_newer(14, 0)) if device.type == "mps" else choose_target().has_bf16_dot


def _present(device: torch.device) -> torch.device:
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UnsupportedError("torch:mps needs a Mac with Apple silicon, and PyTorch finds none. Use --device cpu.")
    if device.type != "cuda":
        return device
    if not torch.backends.cuda.is_built():
        raise UnsupportedError(
            f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build from pytorch.org, or use "
            "--device cpu."
        )
    if (index := device.index or 0) >= (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise UnsupportedError(
            f"torch:{device} is not there: PyTorch finds {count} CUDA devices. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu."
        )
    return torch.device("cuda", index)
