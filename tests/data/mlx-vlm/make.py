"""Writes `paligemma2/` with mlx-vlm 0.8.6, which is too heavy to be a dependency of the tests."""

import json
import shutil
import tempfile
from pathlib import Path

from mlx_vlm.convert import convert

import gemmule

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as scratch:
    source, out = Path(scratch) / "source", Path(scratch) / "out"
    # mlx-vlm needs a processor, the published names and these two keys.
    gemmule.convert(HERE.parent / "sbs" / "tiny-paligemma2" / "hf", source)
    config = json.loads((source / "config.json").read_text())
    config["vision_config"] |= {"model_type": "siglip_vision_model", "projection_dim": config["projection_dim"]}
    (source / "config.json").write_text(json.dumps(config))
    convert(str(source), str(out))
    (HERE / "paligemma2").mkdir(exist_ok=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(out / name, HERE / "paligemma2")
