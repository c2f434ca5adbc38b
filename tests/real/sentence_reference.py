"""Vectors from sentence-transformers: `python sentence_reference.py MODEL INPUTS.pickle OUT.npy`.

Its processor needs torchvision, whose presence changes how transformers resizes in every other test. So it has a
process, and a folder of packages, of its own.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

if __name__ == "__main__":
    # PyPI's torchvision is built for CUDA. Its Python half imports once the ops that it expects have names.
    for op in ("nms", "qnms"):
        torch.library.define(f"torchvision::{op}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    from sentence_transformers import SentenceTransformer

    name, inputs, out = sys.argv[1:]
    model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": torch.float32})
    np.save(out, [model.encode(item, **options) for item, options in pickle.loads(Path(inputs).read_bytes())])
