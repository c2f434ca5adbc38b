"""The MLX backend on a real GGUF: its memory, and its logits beside those of transformers.

python benchmarks/mlx_backend.py gemma-3-270m-q4_k_m.gguf

On MLX's CPU build that takes minutes, so the output head runs for some positions only.
"""

import argparse
import functools
import os
from pathlib import Path
from unittest import mock

import gguf
import mlx.core as mx
import numpy as np
import torch
import transformers

import gemmule
from gemmule.core.logits import kl_divergences

PROSE = Path(__file__).parents[1] / "tests" / "data" / "prose.txt"


def reference_logits(file: Path, ids: list[int], positions: range) -> np.ndarray:
    reader = functools.cache(gguf.GGUFReader)  # it is slow over a Gemma's vocabulary, and is asked several times
    with mock.patch("gguf.GGUFReader", lambda path: reader(os.path.realpath(path))):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            file.parent, gguf_file=file.name, dtype=torch.float32, attn_implementation="eager"
        )
    with torch.inference_mode():
        return model(torch.tensor([ids]), logits_to_keep=torch.tensor(positions)).logits[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, default=576)
    parser.add_argument("--every", type=int, default=6, help="the step between the positions that are compared")
    arguments = parser.parse_args()
    file, size = arguments.file, arguments.file.stat().st_size
    with gemmule.load(file, device="cpu") as model:
        ids = model.tokenize(PROSE.read_text())[: arguments.tokens]
    positions = range(arguments.every - 1, len(ids), arguments.every)
    expected = reference_logits(file, ids, positions)
    print(f"{len(positions)} of {len(ids)} positions, on {mx.device_info()['device_name']}", flush=True)

    for precision in ("float32", "fast"):
        before = mx.get_active_memory()
        with mock.patch("gemmule.backends.mlx.device.has_gpu", lambda: True):  # its number types, on any build
            model = gemmule.load(file, device="mlx", precision=precision)
        with model:
            taken = mx.get_active_memory() - before
            ours = model.logits(ids, positions=positions)
        print(
            f"{precision}: mean KL {kl_divergences(expected, ours).mean():.2g}, "
            f"largest difference {np.abs(expected - ours).max():.2g}, "
            f"weights {taken / 1e6:.1f} MB, {taken / size:.3f} times the file",
            flush=True,
        )


if __name__ == "__main__":
    main()
